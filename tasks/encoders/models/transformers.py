"""Running a vision backbone, a CLIP or a SigLIP of the transformers library, and Talk2DINO's text tower."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers.utils.peft_utils import find_adapter_config_file

from tasks.checkpoints.hub import hub_refusal
from tasks.checkpoints.state import describe_misfit, load_exactly, read_state
from tasks.encoders.base import ADAPTER_REFUSAL, Weights
from tasks.encoders.kinds import PROJECTION_KEY, Talk2DinoSpec
from tasks.encoders.models.base import Call, Encoder, TextTower, in_batches
from tasks.encoders.models.causal import CausalTower, Tokens
from tasks.encoders.models.layers import Trace
from tasks.encoders.transformers import TransformersSpec
from tasks.errors import WeightsError, counted, first_line
from tasks.images.preprocess import INTERPOLATIONS, Preprocess

# A checkpoint that was saved with another head may lack these tensors, or have them though its network does not.
_OPTIONAL = ("pooler.", "mask_token", "position_ids")
_EMBEDDINGS = ("image_embeds", "pooler_output", "cls_token_value")  # the outputs that can be a model's own embedding
_LACKS = {
    "auto": "has no embedding of its own, and no single class token",
    "cls": "has no single class token",
    "patch_mean": "gives no patches that orch can tell from its other tokens",
}
_LEAST_VOCABULARY = 16


def load(spec: TransformersSpec, weights: Weights, device: torch.device) -> Encoder:
    """Load a backbone, with or without Talk2DINO's text tower, or a model that has two towers of its own."""
    if weights.traits.has_text and not isinstance(spec, Talk2DinoSpec):
        return DualEncoder(*spec.source(weights), device)
    backbone: Any = Backbone(*spec.source(weights), weights.identity["pooling"], device)
    if isinstance(spec, Talk2DinoSpec):
        backbone.text_tower = _talk2dino_texts(spec, weights, backbone.network.config.hidden_size, device)
    return backbone


class Backbone(Encoder):
    """A vision-only model. Its tower returns the last layer's states, and the model's own embedding if it has one."""

    def __init__(self, name: str, revision: str | None, pooling: str, device: torch.device) -> None:
        model, self._missing, self._extra = _load_model(name, revision)
        if model.main_input_name != "pixel_values" or getattr(model.config, "is_encoder_decoder", False):
            raise WeightsError(f"{name} is a {type(model).__name__}, not a vision backbone, a CLIP or a SigLIP")
        if getattr(model.config, "mask_ratio", 0):
            model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
        processor = _fetch(transformers.AutoImageProcessor, name, revision)
        has_pooler = not any("pooler." in key for key in self._missing)  # transformers would make up a random one
        tower = Call(partial(_states_and_embedding, has_pooler), model.to(device))
        super().__init__(tower, _recipe(processor), partial(_process, processor))
        self.network, self._pooling = model, pooling

    def configure(self, changes: Mapping[str, Any], layers: Sequence[int]) -> None:
        super().configure(changes, ())
        trace = Trace(self.tower, self.sample_inputs(), self.network)
        states, embedding = trace.output
        self._layout = trace.layout(states)
        # Where timm's ViT has no class token, the first token may be a register.
        has_class_token = getattr(getattr(self.network, "timm_model", None), "cls_token", True) is not None
        self._unused = {}  # for each pooling that is possible, the tensors that it does not depend on
        if has_class_token and trace.starts_with_class_token(states):
            self._unused["cls"] = self._unused["auto"] = trace.unused_by(states)
        if embedding is not None:
            self._unused["auto"] = trace.unused_by(embedding)
        if self._layout:
            self._unused["patch_mean"] = trace.unused_by(states)
        self._require(self._pooling)
        super().configure({}, layers)

    def offer_pooling(self, name: str) -> None:
        self._require(name)
        self.poolings = {**self.poolings, name: partial(self._pool, name)}

    def finish(self, features: Any) -> Tensor:
        return self._pool(self._pooling, features)

    def patches(self, features: Any) -> Tensor:
        if self._layout is None:
            raise WeightsError(f"it {_LACKS['patch_mean']}.")
        return self._layout.patches(features[0]).float()

    def _pool(self, pooling: str, features: Any) -> Tensor:
        states, embedding = features
        if pooling == "patch_mean":
            return self.patches(features).mean(dim=1)
        return (states[:, 0] if pooling == "cls" or embedding is None else embedding).float()

    def _require(self, pooling: str) -> None:
        """Raise a `WeightsError` unless a pooling is possible, and name the checkpoint's tensors that it leaves out."""
        if pooling not in self._unused:
            others = " or ".join(f"`pooling: {name}`" for name in self._unused)
            advice = f"Set {others}" if others else "Run it as an encoder of your own"
            raise WeightsError(f"it {_LACKS[pooling]}. {advice}.")
        unused = [key for key in self._unused[pooling] if key not in self._missing]
        self.concerns += _name_unused([*self._extra, *unused], f" with `pooling: {pooling}`")


def _states_and_embedding(has_pooler: bool, model: Any, pixels: Tensor) -> tuple[Any, Tensor | None]:
    output = model(pixel_values=pixels, return_dict=True)
    found = next((output[key] for key in _EMBEDDINGS if key in output), None)
    is_vector = has_pooler and isinstance(found, Tensor) and found.numel() == len(pixels) * max(found.shape[1:])
    return output.get("last_hidden_state"), found.flatten(1) if found is not None and is_vector else None


def _talk2dino_texts(spec: Talk2DinoSpec, weights: Weights, width: int, device: torch.device) -> TextTower:
    """Return Talk2DINO's text tower: a small network that maps CLIP's text features into the backbone's space.

    Images are embedded by the backbone alone. Their pooling is never guided by a text, because the only text available
    for an image would be its label.
    """
    from tasks.encoders.models import open_clip

    clip = open_clip.load(spec.text_model(), replace(weights, identity=weights.identity["text"]), device).text_tower
    with torch.inference_mode():
        text_width = clip(["a"]).shape[1]
    first, second = nn.Linear(text_width, width), nn.Sequential(nn.Linear(width, width))
    projection = nn.Sequential(OrderedDict(linear_layer=first, activation=nn.Tanh(), hidden_layers=second))
    file = weights.files[PROJECTION_KEY]
    state = {key.replace("linear_layer2.", "hidden_layers.0."): value for key, value in read_state(file).items()}
    load_exactly(projection, state, file, f"a Talk2DINO projection from {text_width} to {width} dimensions", device)
    return lambda prompts: projection(clip(prompts))


def _name_unused(keys: Sequence[str], when: str = "") -> list[str]:
    """Return a warning that names the modules of a checkpoint's unused tensors, if any could matter."""
    keys = [key for key in keys if not key.endswith(_OPTIONAL)]
    modules = ", ".join(dict.fromkeys(".".join(key.split(".")[:-1][:2]) or key for key in keys))
    return [f"leaves {counted(len(keys), 'tensor')} of its checkpoint unused{when}: {modules}"] if keys else []


class DualEncoder(Encoder):
    """A model with two towers, such as CLIP. Its image and text vectors are the towers' unnormalised features."""

    def __init__(self, name: str, revision: str | None, device: torch.device) -> None:
        model, _, self._extra = _load_model(name, revision)
        processor = _fetch(transformers.AutoImageProcessor, name, revision)
        self._model, self._tokenizer = model.to(device), _fetch(transformers.AutoTokenizer, name, revision)
        if len(self._tokenizer) < _LEAST_VOCABULARY:  # transformers makes an empty tokenizer if its files are missing
            raise WeightsError(f"{name} has no tokenizer. Save the model's processor beside it")
        self._context = model.config.text_config.max_position_embeddings
        tower = Call(lambda model, pixels: model.get_image_features(pixel_values=pixels).pooler_output, model)
        if model.config.model_type == "siglip2":
            super().__init__(Call(_flexible_features, model), None, partial(_flexible_patches, processor))
        else:
            super().__init__(tower, _recipe(processor), partial(_process, processor))
        self.network, self.text_tower = model.vision_model, in_batches(self._padded)
        if model.config.model_type == "clip":
            text = model.text_model
            embeddings = text.embeddings.token_embedding.weight, text.embeddings.position_embedding.weight
            read = nn.Sequential(text.final_layer_norm, model.text_projection)
            causal = CausalTower(self._tokens, *embeddings, text.encoder.layers, read, "attention_mask")
            if causal.reproduces(self._padded):
                self.text_tower = causal

    def _padded(self, prompts: Sequence[str]) -> Tensor:
        """Embed prompts that are padded to the full context length. SigLIP was trained so, with no attention mask."""
        options = {"padding": "max_length", "truncation": True, "max_length": self._context, "return_tensors": "pt"}
        encoded = self._tokenizer(list(prompts), return_attention_mask=True, **options).to(self._model.device)
        # AIMv2 needs the mask. A causal tower never sees the padding anyway.
        mask = encoded["attention_mask"] if self._model.config.model_type == "aimv2" else None
        return self._model.get_text_features(encoded["input_ids"], mask).pooler_output

    def configure(self, changes: Mapping[str, Any], layers: Sequence[int]) -> None:
        if self._model.config.model_type == "siglip2" and (changes or layers):
            key = "preprocess" if changes else "layers"
            raise WeightsError(f"a NaFlex model cuts each image up in its own proportions, and pads. Delete `{key}`.")
        self.concerns += _name_unused(self._extra)
        super().configure(changes, layers)

    def _tokens(self, prompts: Sequence[str]) -> list[Tokens]:
        sequences = self._tokenizer(list(prompts), truncation=True, max_length=self._context)["input_ids"]
        return [tuple(tokens[: tokens.index(self._tokenizer.eos_token_id) + 1]) for tokens in sequences]


def _flexible_patches(processor: Any, image: Image) -> Tensor:
    """Return a NaFlex model's input as one `(1, patches, values + 2)` tensor.

    The last two columns mark the patches that are no padding, and those of the first row. Unlike the grid's sides
    themselves, such marks are exact in half precision.
    """
    inputs = processor(images=image, return_tensors="pt")
    patches, mask = inputs["pixel_values"][0], inputs["pixel_attention_mask"][0]
    _, width = inputs["spatial_shapes"][0]
    return torch.column_stack([patches, mask, torch.arange(len(mask)) < width])[None]


def _flexible_features(model: Any, inputs: Tensor) -> Tensor:
    """Return the features of a batch of `_flexible_patches`."""
    mask, widths = inputs[:, 0, :, -2].long(), inputs[:, 0, :, -1].long().sum(dim=1)
    shapes = torch.stack([mask.sum(dim=1) // widths, widths], dim=1)
    output = model.get_image_features(inputs[:, 0, :, :-2], pixel_attention_mask=mask, spatial_shapes=shapes)
    return output.pooler_output


def _fetch(kind: Any, name: str, revision: str | None, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # each file format and the hub raise errors of their own
        raise WeightsError(f"cannot load {name}: {hub_refusal(error) or first_line(error)}") from error


def _load_model(name: str, revision: str | None) -> tuple[Any, list[str], list[str]]:
    """Return a model, the optional tensors that its checkpoint lacks, and those of other heads that it has."""
    # Otherwise transformers sends the name of a repository of .bin files to an online service, to have it converted.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    if revision and find_adapter_config_file(name, revision=revision):
        raise WeightsError(f"{name} {ADAPTER_REFUSAL}")
    # `AutoModel` would drop the projection of an image tower that was saved without its text tower.
    saved_as = (_fetch(transformers.AutoConfig, name, revision).architectures or [""])[0]
    kind = getattr(transformers, saved_as, None) if saved_as.endswith("VisionModelWithProjection") else None
    options = {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _fetch(kind or transformers.AutoModel, name, revision, dtype=torch.float32, **options)
    missing, extra = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    # An extra tensor may be of another task's head, but not of a layer that the configuration omits.
    parts = tuple(f"{child}." for child, _ in model.named_children())
    layers = [key for key in extra if key.removeprefix(f"{model.base_model_prefix}.").startswith(parts)]
    lacking, left = ([key for key in keys if not any(part in key for part in _OPTIONAL)] for keys in (missing, layers))
    if misfit := describe_misfit(lacking, left, {key: shapes for key, *shapes in sorted(report["mismatched_keys"])}):
        raise WeightsError(f"the weights of {name} do not fit its config.json: {misfit}")
    if revision is None:
        # transformers memory-maps a local folder's files. Copy the tensors, or overwriting a file would change them.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model, missing, extra


def _process(processor: Any, image: Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


def _recipe(processor: Any) -> Preprocess | None:
    """Return the `Preprocess` that an image processor's settings suggest, if any. `Encoder` tests it on images."""
    settings = processor.to_dict()
    size, crop_size = dict(settings.get("size") or {}), dict(settings.get("crop_size") or {})
    method = next((name for name, code in INTERPOLATIONS.items() if code == settings.get("resample")), None)
    squash, resize = not size.get("shortest_edge"), size.get("shortest_edge") or size.get("height")
    statistics = [settings.get(key) for key in ("image_mean", "image_std")]
    if not (method and resize and all(statistics)) or size.get("longest_edge"):
        return None
    crop = (settings.get("do_center_crop") and crop_size.get("height")) or resize
    if settings.get("crop_pct") and not squash:  # the convention of ConvNeXt and ResNet
        crop, squash = resize, resize >= 384
        resize = resize if squash else int(resize / settings["crop_pct"])
    mean, std = (tuple(torch.tensor(each, dtype=torch.float64).expand(3).tolist()) for each in statistics)
    by_torch = getattr(processor, "backend", None) == "torchvision"
    recipe = Preprocess(resize, crop, squash, mean, std, method, round_down=True, by_torch=by_torch)
    return recipe if crop <= resize else None
