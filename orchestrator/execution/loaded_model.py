"""The requests that a loaded encoder answers, whether it is in a Ray actor or in the driver's process."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Embedded, Mode, Profile
from tasks.images.rendering import Rendering
from tasks.memory import collector_paused
from tasks.metrics.bootstrap import Floats
from tasks.metrics.observations import Observation
from tasks.study.settings import Settings

if TYPE_CHECKING:
    import torch

    from tasks.encoders.running.embedder import Decoded
    from tasks.model.patch_scoring import PatchScoring


class PooledWork(NamedTuple):
    """The `arguments` of a `PooledCell`. A model fetches them only if `key` is not that of the cell that it holds."""

    key: str
    arguments: Callable[[], dict[str, Any]]


class Model(NamedTuple):
    """A model to load. With `both_poolings`, it also embeds images in the pooling that it does not use."""

    name: str
    spec: EncoderSpec
    weights: Weights
    both_poolings: bool = False


class LoadedModel:
    """One model on one device. Only loading it imports torch.

    Attributes:
        concerns: Warnings about the model, for the user.
    """

    @collector_paused()
    def __init__(self, model: Model, device: "torch.device", threads: int, beside: Mapping[str, "LoadedModel"]) -> None:
        """Load the model. `beside` holds the models on the same device, by name."""
        from tasks.encoders.running.embedder import Embedder

        self._pooled: tuple[str, PatchScoring] | None = None
        self._switching, self._beside = threading.Lock(), beside
        imported = set(sys.modules)
        encoder = model.spec.load(model.weights, device)
        if model.both_poolings:
            encoder.offer_other_pooling()
        self._embedder = Embedder(encoder, device, threads)
        self._profile = self._embedder.profile()
        self.concerns = list(model.spec.concerns(model.weights, set(sys.modules) - imported))

    def profile(self) -> Profile:
        return self._profile

    def choose_mode(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> Mode:
        return self._embedder.choose_mode(modes, samples)

    def images(
        self,
        files: Sequence[bytes],
        mode: Mode,
        images_left: int,
        rendering: Rendering,
        companions: Mapping[str, Mode] | None = None,
    ) -> Embedded:
        """Embed images. Each of the `companions`, which are loaded beside this model, embeds the same decoded ones."""
        decoded: Decoded | None = {} if companions else None

        def embed(model: LoadedModel, mode: Mode) -> Embedded:
            if model._pooled:  # a finished cell's prompts would stay in the GPU's memory
                model._pooled = None
                model._embedder.forget_memory_limits()
            return model._embedder.images(files, mode, images_left, rendering, decoded=decoded)

        embedded = embed(self, mode)
        return replace(
            embedded, companions={name: embed(self._beside[name], its) for name, its in (companions or {}).items()}
        )

    def texts(self, prompts: Sequence[str]) -> Embedded:
        return self._embedder.texts(prompts)

    def observe(
        self, files: Sequence[bytes], true_pairs: NDArray[np.int64], mode: Mode, rendering: Rendering, work: PooledWork
    ) -> tuple[list[Observation], dict[int, str], str | None]:
        """Return the values of `PatchScoring.observe`, followed by any warning about the GPU's memory."""
        from tasks.model.patch_scoring import PatchScoring, PooledCell

        def make_cell(device: "torch.device") -> PooledCell:
            return PooledCell(**work.arguments(), device=device)

        with self._switching:
            if self._pooled is None or self._pooled[0] != work.key:
                self._embedder.forget_memory_limits()
                patches = partial(self._embedder.patches, mode=mode, rendering=rendering)
                self._pooled = work.key, PatchScoring(make_cell, patches, self._embedder.device)
            scoring = self._pooled[1]
        return *scoring.observe(files, true_pairs), scoring.fallback.notice

    def feasibility(self, settings: Settings, embeddings: Embeddings) -> Floats:
        """Compute a zero-shot cell's feasibility here: a Ray task could wait forever for the model's cores."""
        from tasks.model.vector_scoring import VectorScoring

        return VectorScoring(settings, embeddings, {}).feasibility()
