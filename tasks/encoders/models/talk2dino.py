"""Running Talk2DINO: DINOv2 for images, and a small network that maps CLIP's text features into DINOv2's space."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tasks.checkpoints.state import load_exactly, read_state
from tasks.encoders.base import Weights
from tasks.encoders.kinds import PROJECTION_KEY, Talk2DinoSpec
from tasks.encoders.models import open_clip
from tasks.encoders.models.transformers import Backbone


def load(spec: Talk2DinoSpec, weights: Weights, device: torch.device) -> Backbone:
    """Load the backbone, and give it a text tower.

    Images are embedded by the backbone alone. Their pooling is never guided by a text, because the only text available
    for an image would be its label.
    """
    clip = open_clip.load(spec.text_model(), replace(weights, identity=weights.identity["text"]), device).text_tower
    backbone: Any = Backbone(*spec.source(weights), weights.identity["pooling"], device)
    with torch.inference_mode():
        text_width, width = clip(["a"]).shape[1], backbone.network.config.hidden_size
    first, second = nn.Linear(text_width, width), nn.Sequential(nn.Linear(width, width))
    projection = nn.Sequential(OrderedDict(linear_layer=first, activation=nn.Tanh(), hidden_layers=second))
    file = weights.files[PROJECTION_KEY]
    state = {key.replace("linear_layer2.", "hidden_layers.0."): value for key, value in read_state(file).items()}
    load_exactly(projection, state, file, f"a Talk2DINO projection from {text_width} to {width} dimensions", device)
    backbone.text_tower = lambda prompts: projection(clip(prompts))
    return backbone
