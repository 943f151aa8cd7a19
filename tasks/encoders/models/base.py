"""The base class of loaded models, which is the interface that `Embedder` uses."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from tasks.checkpoints.guard import FileGuard
from tasks.encoders.interface import Part
from tasks.encoders.models.layers import Tapped
from tasks.errors import WeightsError
from tasks.images.preprocess import ESSENTIALS, Preprocess, is_oblong

# A tower returns its features. With `layers`, it returns a tuple of those and of each layer's vectors.
Tower = Callable[[Tensor], Any]
Transform = Callable[[Image.Image], Tensor]
TextTower = Callable[[Sequence[str]], Tensor]

_TEXT_BATCH = 256
_SAMPLE_SIZES = ((333, 250), (151, 202), (98, 97))  # of the images on which a recipe is compared with a library's
_SAME_PIXELS, _NEAR_PIXELS = 1e-5, 0.03  # mean differences of normalised inputs, in which a grey level is about 0.015


class Encoder:
    """A loaded model: an image tower with its preprocessing and pooling, and optionally a text tower.

    Attributes:
        tower: The float32 network that maps `(n, 3, height, width)` inputs to features.
        network: The part of `tower` that holds the image blocks, and no text blocks.
        text_tower: If the model `has_text`, the function that maps prompts to `(n, d)` features.
        layers: The numbers of the blocks whose vectors `tower` returns too.
        poolings: Further ways to `finish` the features whose vectors are wanted too, by name.
        preprocess: The model's preprocessing recipe, or None if a `Preprocess` cannot express it.
        own_transform: The preprocessing of the model's own code, unless `preprocess` gives exactly the same pixels.
        curvature: The curvature `c` of a hyperbolic model.
        has_text: Whether the model embeds prompts.
        has_unhashed_weights: Whether it loaded weights that its identity does not cover.
        thread_safe: Whether several threads may run the tower at once.
        concerns: Warnings for the user. Each completes a sentence that starts with the model's name.
        guard: The guard that watches those of the model's files that it may still read after it is loaded.
    """

    text_tower: TextTower
    layers: Sequence[int] = ()
    poolings: Mapping[str, Callable[[Tensor], Tensor]] = {}
    curvature: float | None = None
    guard = FileGuard({})
    has_text = has_unhashed_weights = False
    thread_safe = True

    def __init__(self, tower: nn.Module, preprocess: Preprocess | None, transform: Transform | None = None) -> None:
        """Wrap an image tower. `preprocess` counts only as far as it agrees with the library's `transform`, if any."""
        self.tower, self.network = tower.eval(), tower
        self.preprocess, self.own_transform, self.concerns = preprocess, transform, list[str]()
        if preprocess and transform:
            difference = max(_difference(preprocess, transform, size) for size in _SAMPLE_SIZES)
            self.preprocess = preprocess if difference <= _NEAR_PIXELS else None
            self.own_transform = None if difference <= _SAME_PIXELS else transform

    def configure(self, changes: Mapping[str, Any], layers: Sequence[int]) -> None:
        """Apply the user's `changes` to the preprocessing, and offer their `layers`, or raise a `WeightsError`."""
        if changes:
            self.override(changes)
        if layers:
            self.offer_layers(layers)

    def offer_layers(self, layers: Sequence[int]) -> None:
        """Make the tower return the vectors of the blocks with these numbers too, or raise a `WeightsError`."""
        self.tower, self.layers = Tapped(self.tower, self.network, layers, self.sample_inputs()), layers

    def offer_pooling(self, name: str) -> None:
        """Make `vectors` give the output in another pooling too, or raise a `WeightsError`."""
        raise WeightsError("it has no choice of pooling.")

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
        self.preprocess, self.own_transform = recipe, None

    def sample_inputs(self) -> Tensor:
        """Return the inputs of two fixed images, on which a loaded model is tried."""
        gradients = (Image.radial_gradient("L"), Image.linear_gradient("L"))
        return torch.stack([self.transform(ImageOps.colorize(each, "navy", "orange")) for each in gradients])

    def require_repeatable(self) -> None:
        """Raise a `WeightsError` if an image's vector changes by itself. That of a built-in model cannot."""

    def transform(self, image: Image.Image) -> Tensor:
        """Convert an RGB image to the tower's exact `(3, height, width)` input."""
        if self.preprocess and (self.own_transform is None or is_oblong(*image.size)):
            return self.preprocess.normalise(torch.from_numpy(self.preprocess.levels(image)))
        assert self.own_transform is not None
        return self.own_transform(image)

    def tower_in(self, dtype: torch.dtype) -> Tower:
        """Return a version of the image tower that takes inputs of `dtype`.

        On a CPU only the matrix products are in bfloat16. The sum that runs from block to block stays in float32, so
        that rounding errors do not pile up in it.
        """
        if dtype == torch.float32:
            return self.tower
        tower = copy.deepcopy(self.tower)
        if dtype != torch.bfloat16 or any(weights.device.type != "cpu" for weights in tower.parameters()):
            return tower.to(dtype)
        for module in tower.modules():
            if isinstance(module, nn.Linear):
                module.bfloat16()  # once, where autocast would do so for every batch
            elif isinstance(module, nn.Conv2d):  # a ViT's sum starts from one, and would take on its precision
                module.register_forward_hook(lambda module, inputs, output: output.float())
        return autocast(tower, "cpu", dtype)

    def features(self, returned: Any) -> Tensor:
        """Return the features among what the tower returned."""
        return returned[0] if self.layers else returned

    def vectors(self, returned: Any) -> dict[Part, Tensor]:
        """Return the `(n, width)` float32 vectors of the output, of each other pooling and of each layer."""
        features = self.features(returned)
        parts: dict[Part, Tensor] = {None: self.finish(features)}
        parts.update((name, pool(features)) for name, pool in self.poolings.items())
        parts.update(zip(self.layers, returned[1:] if self.layers else (), strict=True))
        return parts

    def finish(self, features: Tensor) -> Tensor:
        """Convert the tower's features, in any precision, to the `(n, d)` float32 vectors that are stored."""
        return features.float()

    def patches(self, features: Tensor) -> Tensor:
        """Convert the tower's features to `(n, patches, d)` float32 vectors, for zero-shot scores that use patches."""
        raise NotImplementedError(f"{type(self).__name__} has no patches")


def in_batches(encode: TextTower) -> TextTower:
    """Return a text tower that gives `encode` a limited number of prompts at a time."""
    return lambda prompts: torch.cat(
        [encode(list(prompts[start : start + _TEXT_BATCH])) for start in range(0, len(prompts), _TEXT_BATCH)]
    )


def autocast(tower: Tower, device_type: str, dtype: torch.dtype) -> Tower:
    """Return a tower that leaves it to torch which of its operations are computed in `dtype`."""

    def run(pixels: Tensor) -> Any:
        with torch.autocast(device_type, dtype):
            return tower(pixels.float())

    return run


def _difference(recipe: Preprocess, transform: Transform, size: tuple[int, int]) -> float:
    """Return the mean difference between the inputs that a recipe and a transform make of an image of noise."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
    ours, theirs = recipe.normalise(torch.from_numpy(recipe.levels(image))), transform(image)
    return float((ours - theirs).abs().mean()) if ours.shape == theirs.shape else np.inf


class Call(nn.Module):
    """A module that computes `function(*parts, pixels)`.

    The parts are registered as submodules, so a deep copy of this module uses its own copies of their weights.
    """

    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.parts, self._function = nn.ModuleList(parts), function

    def forward(self, pixels: Tensor) -> Any:
        return self._function(*self.parts, pixels)
