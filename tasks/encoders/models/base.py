"""The base class of loaded models, which is the interface that `Embedder` uses."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from tasks.checkpoints.guard import FileGuard
from tasks.encoders.interface import OTHER_POOLING
from tasks.encoders.models.layers import Tapped
from tasks.encoders.models.mixed_precision import MixedPrecision
from tasks.errors import WeightsError
from tasks.images.preprocess import ESSENTIALS, Preprocess, is_oblong
from tasks.images.rendering import Rendering

# A tower returns its features. With `layers`, it returns a tuple of those and of each layer's vectors.
Tower = Callable[[Tensor], Any]
Transform = Callable[[Image], Tensor]


class Encoder:
    """A loaded model: an image tower with its preprocessing and pooling, and optionally a text tower.

    Attributes:
        tower: The float32 network that maps `(n, 3, height, width)` inputs to features.
        network: The part of `tower` that holds the image blocks, and no text blocks.
        layers: The numbers of the blocks whose vectors `tower` returns too.
        other_pooling: A second way to `finish` the features, if its vectors are wanted too.
        widths: The widths of the output and of the `further_parts`. They are known once `vectors` has been called.
        preprocess: The model's preprocessing recipe, or None if a `Preprocess` cannot express it. The `uint8` and
            `nvjpeg` decoders need a recipe.
        curvature: The curvature `c` of a hyperbolic model.
        pools_patches: Whether zero-shot scores read the `patches`.
        thread_safe: Whether several threads may run the tower at once.
        rendering: How image files are turned into RGB pixels for this model.
        guard: The guard that watches the model's files, if the model may still read them after it is loaded.
    """

    layers: Sequence[int] = ()
    other_pooling: Callable[[Tensor], Tensor] | None = None
    widths: Sequence[int] = ()
    curvature: float | None = None
    rendering = Rendering()
    guard: FileGuard | None = None
    pools_patches = False
    thread_safe = True

    def __init__(self, tower: nn.Module, preprocess: Preprocess | None, transform: Transform | None = None) -> None:
        """Wrap an image tower.

        `transform` is the preprocessing of the model's own library. It is preferred to `preprocess`, so that the
        features match the library's exactly.
        """
        self.tower, self.preprocess, self._transform = tower.eval(), preprocess, transform
        self.network = tower

    def offer_layers(self, layers: Sequence[int]) -> None:
        """Make the tower return the vectors of the blocks with these numbers too, or raise a `WeightsError`."""
        self.tower, self.layers = Tapped(self.tower, self.network, layers), layers

    def offer_other_pooling(self) -> None:
        """Make `vectors` end with the output in the model's other pooling. This does nothing if it has no other."""

    @property
    def further_parts(self) -> Sequence[int]:
        """The keys in `Embedded.layers` of the vectors that follow the output's."""
        return [*self.layers, OTHER_POOLING] if self.other_pooling else self.layers

    def override(self, changes: Mapping[str, Any]) -> None:
        """Change some fields of the preprocessing recipe.

        Raises:
            WeightsError: If the resulting recipe is incomplete, or its crop is larger than its resized image.
        """
        if self.preprocess is None and (lacking := [key for key in ESSENTIALS if key not in changes]):
            raise WeightsError(
                f"its preprocessing can only be replaced whole. Add {', '.join(lacking)} to `preprocess`."
            )
        recipe = replace(self.preprocess or Preprocess(), **changes, by_torch=False)
        if recipe.crop > recipe.resize:
            raise WeightsError(f"`preprocess` would crop {recipe.crop} pixels out of {recipe.resize}. Give both sizes.")
        self.preprocess, self._transform = recipe, None

    def probe(self) -> list[float] | None:
        """Return the `Profile.probe` of the model. Raise a `WeightsError` if its vectors change by themselves."""
        return None

    def check_files(self) -> None:
        """Raise a `WeightsError` if the model's files have changed since they were hashed."""
        if self.guard:
            self.guard.check()

    def transform(self, image: Image) -> Tensor:
        """Convert an RGB image to the tower's `(3, height, width)` input."""
        if self.preprocess and (self._transform is None or is_oblong(*image.size)):
            return torch.from_numpy(self.preprocess.apply(image))
        assert self._transform is not None
        return self._transform(image)

    @property
    def input_key(self) -> Hashable:
        """A value that two encoders have in common only if they turn any picture into the same input."""
        return self.preprocess.canonical() if self.preprocess and self._transform is None else self

    def tower_in(self, dtype: torch.dtype) -> Tower:
        """Return a version of the image tower that takes inputs of `dtype`."""
        if dtype == torch.float32:
            return self.tower
        if dtype == torch.bfloat16 and all(weights.device.type == "cpu" for weights in self.tower.parameters()):
            return MixedPrecision(self.tower)
        return copy.deepcopy(self.tower).to(dtype)

    def features(self, returned: Any) -> Tensor:
        """Return the features among what the tower returned."""
        return returned[0] if self.layers else returned

    def vectors(self, returned: Any) -> Tensor:
        """Return the float32 vectors of the output and of the `further_parts`, side by side."""
        parts = [self.finish(self.features(returned)), *(returned[1:] if self.layers else ())]
        if self.other_pooling:
            parts.append(self.other_pooling(self.features(returned)))
        self.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, dim=1)

    def finish(self, features: Tensor) -> Tensor:
        """Convert the tower's features, in any precision, to the `(n, d)` float32 vectors that are stored."""
        return features.float()

    def patches(self, features: Tensor) -> Tensor:
        """Convert the tower's features to `(n, patches, d)` float32 vectors, for zero-shot scores that use patches."""
        raise NotImplementedError(f"{type(self).__name__} has no patches")

    def encode_texts(self, prompts: Sequence[str]) -> Tensor:
        """Return the `(n, d)` vectors that are stored for the prompts. Only a model with a text tower has them."""
        raise NotImplementedError(f"{type(self).__name__} has no text tower")


class Call(nn.Module):
    """A module that computes `function(*parts, pixels)`.

    The parts are registered as submodules, so a deep copy of this module uses its own copies of their weights.
    """

    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.parts, self._function = nn.ModuleList(parts), function

    def forward(self, pixels: Tensor) -> Any:
        return self._function(*self.parts, pixels)
