"""Running a model of the open_clip library."""

import json
import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor, nn

from tasks.checkpoints.hub import hub_refusal
from tasks.checkpoints.state import NoRandomWeights, State, load_exactly, read_state
from tasks.encoders.base import Weights
from tasks.encoders.models.base import Call, Encoder, TextTower, in_batches
from tasks.encoders.models.causal import CausalTower, clip_tokens
from tasks.encoders.open_clip import CONFIG, WEIGHTS_KEY, OpenClipSpec
from tasks.errors import WeightsError, first_line
from tasks.images.preprocess import INTERPOLATIONS, Preprocess

# State dict entries that do not affect the features, and that only some checkpoints have.
_UNUSED = ("logit_scale", "logit_bias", "position_ids", "input_resolution", "context_length", "vocab_size")


def load(spec: OpenClipSpec, weights: Weights, device: torch.device) -> Encoder:
    """Build a model's architecture, and load its weights. Its vectors are the towers' unnormalised features."""
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it would warn that the model starts without weights
    file, config = weights.files[WEIGHTS_KEY], weights.files.get(f"open_clip/{CONFIG}")
    name, state = config.parent if config else spec.name, read_state(file)
    try:
        with tempfile.TemporaryDirectory() as folder, NoRandomWeights():
            Path(folder, CONFIG).write_text(json.dumps({"model_cfg": weights.identity["architecture"]}))
            model = open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=False)
        tokenizer = open_clip.get_tokenizer(f"local-dir:{name}" if config else name)
    except Exception as error:  # an architecture may need files from the hub, or may not be an image model
        raise WeightsError(f"open_clip cannot build {name}: {hub_refusal(error) or first_line(error)}") from error
    load_exactly(model, _modernised(model, state), file, f"a checkpoint of {name}", device)
    settings = PreprocessCfg(**{"size": model.visual.preprocess_cfg["size"], **weights.identity["preprocess"]})
    tower = Call(lambda model, pixels: model.encode_image(pixels, normalize=False), model)
    encoder = Encoder(tower, _recipe(settings), image_transform_v2(settings, is_train=False))
    encoder.network, encoder.text_tower = model.visual, _text_tower(model, tokenizer, device)
    return encoder


def _modernised(model: nn.Module, state: State) -> State:
    """Return the state dict with its keys renamed to those of the installed open_clip.

    Unlike open_clip's own loader, this never resizes weights to make them fit a different model.
    """
    state = convert_state_dict(model, state)
    if "positional_embedding" in state and not hasattr(model, "positional_embedding"):
        state = convert_to_custom_text_state_dict(state)
    unused = {key: value for key, value in model.state_dict().items() if key.endswith(_UNUSED)}
    return {key: value for key, value in state.items() if not key.endswith(_UNUSED)} | unused


def _recipe(settings: PreprocessCfg) -> Preprocess | None:
    height, width = settings.input_size[1:]
    if height != width or settings.resize_mode == "longest" or settings.interpolation not in INTERPOLATIONS:
        return None
    squash = settings.resize_mode == "squash"
    return Preprocess(width, width, squash, tuple(settings.mean), tuple(settings.std), settings.interpolation)


def _text_tower(model: Any, tokenizer: Any, device: torch.device) -> TextTower:
    padded = in_batches(lambda prompts: model.encode_text(tokenizer(prompts).to(device), normalize=False))
    text = getattr(model, "text", model)
    if getattr(text, "attn_mask", None) is None or type(tokenizer) is not open_clip.SimpleTokenizer:
        return padded

    def read(states: Tensor) -> Tensor:
        states, projection = text.ln_final(states), text.text_projection
        return states if projection is None else projection(states) if callable(projection) else states @ projection

    embeddings = text.token_embedding.weight, text.positional_embedding
    tower = CausalTower(partial(clip_tokens, tokenizer), *embeddings, text.transformer.resblocks, read)
    return tower if tokenizer.reduction_fn is None and tower.reproduces(padded) else padded
