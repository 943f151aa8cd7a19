"""Running Talk2DINO: DINOv2 for images, and a small network that maps CLIP's text features into DINOv2's space."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from tasks.checkpoints.state import load_exactly, read_state
from tasks.encoders.models.open_clip import TextTower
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
        self._text_tower, self._projection = text_tower, _Projection(text_width, width)
        state = {key.replace("linear_layer2.", "hidden_layers.0."): value for key, value in read_state(file).items()}
        kind = f"a Talk2DINO projection from {text_width} to {width} dimensions"
        load_exactly(self._projection, state, file, kind, device)

    def encode_texts(self, prompts: Sequence[str]) -> Tensor:
        return self._projection(self._text_tower(prompts))


class _Projection(nn.Module):
    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.linear_layer, self.hidden_layers = nn.Linear(text_width, width), nn.Sequential(nn.Linear(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return self.hidden_layers(self.linear_layer(features).tanh())
