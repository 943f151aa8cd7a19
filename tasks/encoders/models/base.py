"""A loaded model, as the embedder uses it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from tasks.checkpoints.guard import FileGuard
from tasks.errors import WeightsError
from tasks.images.preprocess import Preprocess, is_oblong
from tasks.images.rendering import Rendering

Tower = Callable[[Tensor], Tensor]
Transform = Callable[[Image], Tensor]

_ESSENTIALS = ("resize", "crop", "mean", "std")


class Encoder:
    """An image tower, with what comes before and after it; and perhaps a text tower.

    Attributes:
        tower: From `(n, 3, height, width)` inputs to features, in float32.
        preprocess: The model's recipe, if its preprocessing can be put as one. The GPU's path needs it.
        curvature: The `c` of a hyperbolic model.
        thread_safe: Whether several threads may run the tower at once.
        rendering: How it wants image files turned into pixels.
        guard: What watches its files, if it may still read them after it is loaded.
    """

    curvature: float | None = None
    rendering = Rendering()
    guard: FileGuard | None = None
    thread_safe = True

    def __init__(self, tower: nn.Module, preprocess: Preprocess | None, transform: Transform | None = None) -> None:
        """`transform` is the library's own preprocessing. It is preferred, so that features match exactly."""
        self.tower, self.preprocess, self._transform = tower.eval(), preprocess, transform

    def override(self, changes: Mapping[str, Any]) -> None:
        """Change fields of the recipe.

        Raises:
            WeightsError: If no whole recipe results.
        """
        if self.preprocess is None and (lacking := [key for key in _ESSENTIALS if key not in changes]):
            raise WeightsError(
                f"its preprocessing can only be replaced whole. Add {', '.join(lacking)} to `preprocess`."
            )
        recipe = replace(self.preprocess or Preprocess(), **changes, by_torch=False)
        if recipe.crop > recipe.resize:
            raise WeightsError(f"`preprocess` would crop {recipe.crop} pixels out of {recipe.resize}. Give both sizes.")
        self.preprocess, self._transform = recipe, None

    def check_files(self) -> None:
        """Raise a `WeightsError` if what it has computed may come from other files than those that were hashed."""
        if self.guard:
            self.guard.check()

    def transform(self, image: Image) -> Tensor:
        """An RGB image as the `(3, height, width)` input of the tower."""
        if self.preprocess and (self._transform is None or is_oblong(*image.size)):
            return torch.from_numpy(self.preprocess.apply(image))
        assert self._transform is not None
        return self._transform(image)

    def tower_in(self, dtype: torch.dtype) -> Tower:
        """The tower for inputs of `dtype`."""
        return self.tower if dtype == torch.float32 else copy.deepcopy(self.tower).to(dtype)

    def finish(self, features: Tensor) -> Tensor:
        """The tower's output, in any precision, as `(n, d)` stored vectors in float32."""
        return features.float()

    def patches(self, features: Tensor) -> Tensor:
        """The tower's output as `(n, patches, d)` in float32, for a model whose zero-shot scores read those."""
        raise NotImplementedError(f"{type(self).__name__} has no patches")

    def encode_texts(self, prompts: Sequence[str]) -> Tensor:
        """`(n, d)` stored vectors, for a model with text."""
        raise NotImplementedError(f"{type(self).__name__} has no text tower")


class Call(nn.Module):
    """A function of some modules and the pixels, as a module whose copies use their own weights."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.parts, self._function = nn.ModuleList(parts), function

    def forward(self, pixels: Tensor) -> Tensor:
        return self._function(*self.parts, pixels)
