"""Running Talk2DINO: DINOv2 for images, and a small network that maps CLIP's text features into DINOv2's space."""

from collections import OrderedDict
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from tasks.checkpoints.state import load_exactly, read_state
from tasks.encoders.models.base import TextTower
from tasks.encoders.models.transformers import Backbone


class Talk2Dino(Backbone):
    """A loaded Talk2DINO model.

    Images are embedded by the backbone alone. Their pooling is never guided by a text, because the only text available
    for an image would be its label.
    """

    def __init__(
        self, name: str, revision: str | None, pooling: str, text_tower: TextTower, file: Path, device: torch.device
    ) -> None:
        super().__init__(name, revision, pooling, device)
        with torch.inference_mode():
            text_width, width = text_tower(["a"]).shape[1], cast(Any, self.network).config.hidden_size
        first, second = nn.Linear(text_width, width), nn.Sequential(nn.Linear(width, width))
        projection = nn.Sequential(OrderedDict(linear_layer=first, activation=nn.Tanh(), hidden_layers=second))
        state = {key.replace("linear_layer2.", "hidden_layers.0."): value for key, value in read_state(file).items()}
        load_exactly(projection, state, file, f"a Talk2DINO projection from {text_width} to {width} dimensions", device)
        self.text_tower = lambda prompts: projection(text_tower(prompts))
