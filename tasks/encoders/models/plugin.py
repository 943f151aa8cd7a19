"""Running a user's own encoder."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from tasks.checkpoints.guard import noting_reads
from tasks.encoders.base import PreprocessOverride, Weights
from tasks.encoders.models.base import Call, Encoder, Tower, autocast, in_batches
from tasks.encoders.plugin import CODE, PluginSpec
from tasks.errors import WeightsError
from tasks.images.preprocess import Preprocess
from tasks.networks import networks_of
from tasks.plugins import import_class, module_names, users_files

_ROUNDING = 1e-3  # how far two computations of a vector may differ, as a share of its length
_BATCH_ROUNDING = 2e-2  # the same for batches of two sizes, which take other kernels, perhaps in half precision


def load(spec: PluginSpec, weights: Weights, device: torch.device) -> Encoder:
    """Make the user's class, and note whether it loads weights or code that its identity does not cover."""
    folder, options = spec.arguments(weights)
    for name in module_names(name.removeprefix(CODE) for name in weights.files if name.startswith(CODE)):
        if users_files([name]):  # a notebook may have loaded an earlier version of it
            del sys.modules[name]
    imported = set(sys.modules)
    with noting_reads() as read:
        plugin = Plugin(import_class(spec.encoder, folder), options, weights.traits.geometry == "hyperbolic", device)
    read.update(map(os.path.realpath, users_files(set(sys.modules) - imported)))
    # Some loaders open files without Python, so parameters that the hashed files could not hold count too.
    sizes = {id(each): each.numel() for network in plugin.networks for each in network.parameters()}
    hashed_bytes = sum(path.stat().st_size for key, path in weights.files.items() if not key.startswith(CODE))
    unhashed = read - {os.path.realpath(path) for path in weights.files.values()}
    plugin.has_unhashed_weights = bool(unhashed or weights.warnings) or sum(sizes.values()) > hashed_bytes
    return plugin


class Plugin(Encoder):
    """An adapter for an instance of a user's encoder class.

    The class has `encode_images`. It may also have `preprocess` or `transform`, `encode_texts` and `encode_layers`.
    """

    thread_safe = False

    def __init__(self, made: type, options: Mapping[str, Any], hyperbolic: bool, device: torch.device) -> None:
        name = made.__name__
        try:
            inspect.signature(made).bind(device, **options)
        except TypeError as error:
            raise WeightsError(f"{name} cannot be made as {name}(device, **options): {error}") from None
        self._instance, self._device = made(device, **options), device
        if isinstance(self._instance, torch.nn.Module):
            self._instance.to(device)
        self.networks = networks_of(self._instance)
        for network in self.networks:
            network.eval()
        if hyperbolic:
            self.curvature = float(getattr(self._instance, "curvature", None) or 0)
            if not self.curvature > 0:
                raise WeightsError(f"{name} is hyperbolic, so it needs a `curvature` above 0")
        transform, settings = getattr(self._instance, "transform", None), getattr(self._instance, "preprocess", None)
        recipe = None if transform and settings is None else Preprocess()
        super().__init__(Call(partial(self._rows, "encode_images")), recipe)
        if settings is not None:
            try:
                given = PreprocessOverride.model_validate(settings)
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, [name, "preprocess", *first["loc"]]))
                raise WeightsError(f"{place}: {first['msg']}") from None
            if given.as_stored is not None or given.background or given.pixel_range:
                keys = "`pixel_range`, `as_stored` and `background`"  # cache keys need these before the class is loaded
                raise WeightsError(f"{keys} belong in the sweep file's `preprocess`, not the class's")
            self.override(given.changes())
        self.own_transform, self.text_tower = transform, in_batches(partial(self._rows, "encode_texts"))

    def require_repeatable(self) -> None:
        pixels = self.sample_inputs()
        first, again, alone = (
            self.features(self.tower(pixels[:n].to(self._device, copy=True))).float() for n in (2, 2, 1)
        )
        for other, rounding, cause in (
            (again, _ROUNDING, "from one pass to the next"),
            (alone, _BATCH_ROUNDING, "with the other images of its batch"),
        ):
            if (first[:1] - other[:1]).norm() > rounding * first[0].norm():
                raise WeightsError(
                    f"an image's vector changes {cause}. Call eval() on every network, and leave out any random "
                    "augmentation and any statistic of the batch."
                )

    def offer_layers(self, layers: Sequence[int]) -> None:
        def with_layers(pixels: Tensor) -> tuple[Tensor, ...]:
            returned = self._instance.encode_layers(pixels, list(layers))
            if not isinstance(returned, list | tuple) or len(returned) != 1 + len(layers):
                raise WeightsError("`encode_layers` must return a list: the output, and then each layer's vectors.")
            output, *inner = (self._checked("encode_layers", vectors, len(pixels)) for vectors in returned)
            return output, *(vectors.float() for vectors in inner)

        # The output is cached under one key whichever method gave it, so the two must agree.
        with torch.inference_mode():
            self.require_repeatable()  # name the cause if the vectors change by themselves
            pixels = self.sample_inputs()[:1].to(self._device)
            plain, output = self.tower(pixels.clone()).float(), with_layers(pixels)[0].float()
        if plain.shape != output.shape or (plain - output).norm() > _ROUNDING * plain.norm():
            raise WeightsError("the first thing that `encode_layers` returns must be what `encode_images` returns.")
        self.tower, self.layers = Call(with_layers), layers

    def tower_in(self, dtype: torch.dtype) -> Tower:
        return self.tower if dtype == torch.float32 else autocast(self.tower, self._device.type, dtype)

    def _rows(self, method: str, inputs: Any) -> Tensor:
        return self._checked(method, getattr(self._instance, method)(inputs), len(inputs))

    def _checked(self, method: str, returned: Any, count: int) -> Tensor:
        """Return what a method of the plug-in returned as a tensor, if it has a row for each of `count` inputs."""
        vectors = torch.as_tensor(returned, device=self._device)
        if vectors.ndim != 2 or len(vectors) != count:
            shape = tuple(vectors.shape)
            raise WeightsError(f"`{method}` must return one row for each of its {count} inputs, not {shape}.")
        return vectors
