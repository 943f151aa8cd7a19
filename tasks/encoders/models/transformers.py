"""Running a vision backbone, a CLIP or a SigLIP of the transformers library."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers.utils.peft_utils import find_adapter_config_file

from tasks.checkpoints.beside import refuse_adapter
from tasks.checkpoints.hub import hub_refusal
from tasks.encoders.models.base import Call, Encoder
from tasks.encoders.models.causal import CausalTower, Layer, Tokens
from tasks.encoders.models.layers import count_special_tokens, has_channels_last, patch_tokens
from tasks.errors import WeightsError, first_line
from tasks.images.preprocess import INTERPOLATIONS, Preprocess

# Weights that do not affect the embeddings. A checkpoint that was saved with another head may lack them.
_UNUSED = ("pooler.", "mask_token", "position_ids")
_PADDED_BATCH = 256
_LEAST_VOCABULARY = 16


class Backbone(Encoder):
    """A vision-only model. An image's vector is the class token, or the mean of the patches, of the last layer."""

    def __init__(self, name: str, revision: str | None, pooling: str, device: torch.device) -> None:
        model, processor = _load_model(name, revision), _fetch(transformers.AutoImageProcessor, name, revision)
        if model.main_input_name != "pixel_values":
            raise WeightsError(f"{name} is a {type(model).__name__}, not a vision backbone, a CLIP or a SigLIP")
        if getattr(model.config, "mask_ratio", 0):
            model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
        self._special, self._pooling = count_special_tokens(model), pooling
        if pooling == "cls" and not self._special:
            raise WeightsError(f"{name} has no class token. Set `pooling: patch_mean`")
        self.config, self._channels_last = model.config, has_channels_last(model)
        tower = Call(lambda model, pixels: model(pixel_values=pixels).last_hidden_state, model.to(device))
        super().__init__(tower, _recipe(processor), partial(_process, processor))

    def finish(self, features: Tensor) -> Tensor:
        return self._pool(self._pooling, features)

    def offer_pooling(self, name: str) -> None:
        if name == "cls" and not self._special:
            raise WeightsError("it has no class token. Set `pooling: patch_mean`")
        self.poolings = {**self.poolings, name: partial(self._pool, name)}

    def _pool(self, pooling: str, features: Tensor) -> Tensor:
        return self.patches(features).mean(dim=1) if pooling == "patch_mean" else features[:, 0].float()

    def patches(self, features: Tensor) -> Tensor:
        return patch_tokens(features, self._special, self._channels_last).float()


class DualEncoder(Encoder):
    """A model with two towers, such as CLIP. Its image and text vectors are the towers' unnormalised features."""

    def __init__(self, name: str, revision: str | None, device: torch.device) -> None:
        model = _load_model(name, revision).to(device)
        processor = _fetch(transformers.AutoImageProcessor, name, revision)
        self._model, self._tokenizer = model, _fetch(transformers.AutoTokenizer, name, revision)
        if len(self._tokenizer) < _LEAST_VOCABULARY:  # transformers makes an empty tokenizer if its files are missing
            raise WeightsError(f"{name} has no tokenizer. Save the model's processor beside it")
        self._context = model.config.text_config.max_position_embeddings
        tower = Call(lambda model, pixels: model.get_image_features(pixel_values=pixels).pooler_output, model)
        if model.config.model_type == "siglip2":
            super().__init__(Call(_flexible_features, model), None, partial(_flexible_patches, processor))
        else:
            super().__init__(tower, _recipe(processor), partial(_process, processor))
        self.network = model.vision_model
        causal = self._causal_tower() if model.config.model_type == "clip" else None
        self.text_tower = causal if causal and causal.reproduces(self._padded) else self._padded

    def encode_texts(self, prompts: Sequence[str]) -> Tensor:
        return self.text_tower(prompts)

    def _padded(self, prompts: Sequence[str]) -> Tensor:
        """Embed prompts that are padded to the full context length. SigLIP was trained so, with no attention mask."""
        options = {"padding": "max_length", "truncation": True, "max_length": self._context, "return_tensors": "pt"}
        encoded = self._tokenizer(list(prompts), return_attention_mask=True, **options).to(self._model.device)
        masks_padding = self._model.config.model_type == "aimv2"  # a causal tower never sees the padding anyway
        batches = zip(*(encoded[key].split(_PADDED_BATCH) for key in ("input_ids", "attention_mask")), strict=True)
        outputs = (self._model.get_text_features(ids, mask if masks_padding else None) for ids, mask in batches)
        return torch.cat([output.pooler_output for output in outputs])

    def override(self, changes: Mapping[str, Any]) -> None:
        if self._model.config.model_type == "siglip2":
            raise WeightsError("a NaFlex model cuts each image up in its own proportions. Delete `preprocess`.")
        super().override(changes)

    def offer_layers(self, layers: Sequence[int]) -> None:
        if self._model.config.model_type == "siglip2":
            raise WeightsError("the layers of a NaFlex model also hold padding, and are not offered. Delete `layers`.")
        super().offer_layers(layers)

    def _causal_tower(self) -> CausalTower:
        text = self._model.text_model
        return CausalTower(
            self._tokens,
            text.embeddings.token_embedding.weight,
            text.embeddings.position_embedding.weight,
            list(map(_split_layer, text.encoder.layers)),
            torch.nn.Sequential(text.final_layer_norm, self._model.text_projection),
        )

    def _tokens(self, prompts: Sequence[str]) -> list[Tokens]:
        sequences = self._tokenizer(list(prompts), truncation=True, max_length=self._context)["input_ids"]
        return [tuple(tokens[: tokens.index(self._tokenizer.eos_token_id) + 1]) for tokens in sequences]


def _flexible_patches(processor: Any, image: Image) -> Tensor:
    """Return a NaFlex model's input as one `(1, patches, values + 2)` tensor.

    The last two columns mark the patches that are no padding, and those of the first row. Unlike the grid's sides
    themselves, such marks are exact in half precision.
    """
    inputs = processor(images=image, return_tensors="pt")
    patches, mask, (_, width) = (
        inputs["pixel_values"][0],
        inputs["pixel_attention_mask"][0],
        inputs["spatial_shapes"][0],
    )
    return torch.column_stack([patches, mask, torch.arange(len(mask)) < width])[None]


def _flexible_features(model: Any, inputs: Tensor) -> Tensor:
    """Return the features of a batch of `_flexible_patches`."""
    mask, widths = inputs[:, 0, :, -2].long(), inputs[:, 0, :, -1].long().sum(dim=1)
    shapes = torch.stack([mask.sum(dim=1) // widths, widths], dim=1)
    patches = inputs[:, 0, :, :-2]
    return model.get_image_features(
        pixel_values=patches, pixel_attention_mask=mask, spatial_shapes=shapes
    ).pooler_output


def _split_layer(layer: Any) -> Layer:
    attention = layer.self_attn

    def project(states: Tensor) -> Sequence[Tensor]:
        normed = layer.layer_norm1(states)
        return attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed)

    def finish(states: Tensor, attended: Tensor) -> Tensor:
        states = states + attention.out_proj(attended)
        return states + layer.mlp(layer.layer_norm2(states))

    return Layer(attention.num_heads, project, finish)


def _fetch(kind: Any, name: str, revision: str | None, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # each file format and the hub raise errors of their own
        raise WeightsError(f"cannot load {name}: {hub_refusal(error) or first_line(error)}") from error


def _load_model(name: str, revision: str | None) -> Any:
    if revision and find_adapter_config_file(name, revision=revision):
        raise refuse_adapter(name)
    options = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}
    model, report = _fetch(transformers.AutoModel, name, revision, **options)
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)):
        raise WeightsError(f"{name} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    # Unused weights are fine if they are another task's head, but not if they are a layer that the configuration omits.
    prefixes = tuple(f"{child}." for child, _ in model.named_children())
    extra = (key.removeprefix(f"{model.base_model_prefix}.") for key in report["unexpected_keys"])
    if left := sorted(key for key in extra if key.startswith(prefixes) and not any(part in key for part in _UNUSED)):
        raise WeightsError(f"{name} has {len(left)} weights that its config.json has no place for, such as {left[0]}")
    if revision is None:
        # transformers memory-maps a local folder's files. Copy the tensors, or overwriting a file would change them.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model


def _process(processor: Any, image: Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


def _recipe(processor: Any) -> Preprocess | None:
    """Return an image processor's `Preprocess`, or None unless it does a resize, a square crop and a normalisation."""
    settings = processor.to_dict()
    size, crop_size = dict(settings.get("size") or {}), dict(settings.get("crop_size") or {})
    method = next((name for name, code in INTERPOLATIONS.items() if code == settings.get("resample")), None)
    if not (method and all(settings.get(step) for step in ("do_resize", "do_rescale", "do_normalize"))):
        return None
    squash = not size.get("shortest_edge")
    resize = size.get("height") if squash else size["shortest_edge"]
    if not resize or size.get("longest_edge") or size.get("width") not in (None, resize):
        return None
    if settings.get("crop_pct") and not squash:  # the convention of ConvNeXt and ResNet
        crop, squash = resize, resize >= 384
        resize = resize if squash else int(resize / settings["crop_pct"])
    elif settings.get("do_center_crop") and crop_size.get("height") == crop_size.get("width"):
        crop = crop_size.get("height", 0)
    else:
        crop = resize if squash else 0
    by_torch = getattr(processor, "backend", None) == "torchvision"
    mean, std = (
        torch.tensor(settings[key], dtype=torch.float64).expand(3).tolist() for key in ("image_mean", "image_std")
    )
    return (
        Preprocess(resize, crop, squash, tuple(mean), tuple(std), method, round_down=True, by_torch=by_torch)
        if 0 < crop <= resize
        else None
    )
