"""The networks of a pass, loaded on one device. They answer the same calls in a Ray actor and in the driver."""

import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Embedded, Part, Profile
from tasks.images.decoding import Input, Rendering
from tasks.metrics.bootstrap import Floats
from tasks.metrics.observations import Observation
from tasks.study.settings import Settings

if TYPE_CHECKING:
    from tasks.encoders.embedder import Embedder
    from tasks.model.patch_scoring import PatchScoring


class Network(NamedTuple):
    """Weights to load. They serve all the models of a sweep that differ in their pooling or their layers alone.

    Attributes:
        name: The name of the first of those models.
        spec: That model's entry, with the layers of them all.
        outputs: The part of the network's vectors that is each model's output, by the model's name.
        precisions: The precisions in which it is to embed images.
    """

    name: str
    spec: EncoderSpec
    weights: Weights
    outputs: Mapping[str, Part]
    precisions: Collection[str]


class LoadedNetworks:
    """Networks on one device. A method takes any decoded images last, in chunks, as Ray passes them."""

    def __init__(self, threads: int) -> None:
        self._threads, self._embedders = threads, dict[str, "Embedder"]()
        self._pooled: tuple[str, PatchScoring] | None = None
        self._pooling = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the other methods by its name."""
        return getattr(self, method)(*arguments)

    def claim_device(self, use_gpu: bool) -> str | None:
        """Choose the device, before anything is loaded. Return the reason if a GPU was to be used and cannot be."""
        from tasks.hardware.devices import choose_device

        self._device, problem = choose_device(use_gpu=use_gpu)
        return problem

    def load(self, network: Network) -> tuple[Profile, list[str]]:
        """Load a network, and return its profile and any warnings about it."""
        from tasks.encoders.embedder import Embedder

        imported, spec = set(sys.modules), network.spec
        encoder = spec.load(network.weights, self._device)
        for pooling in filter(None, set(network.outputs.values())):
            encoder.offer_pooling(str(pooling))
        embedder = Embedder(encoder, self._device, self._threads, quick_resize=spec.decoder == "uint8")
        self._embedders[network.name], profile = embedder, embedder.profile()
        for precision in network.precisions:
            embedder.forward(precision)
        return profile, [*embedder.concerns, *spec.concerns(network.weights, set(sys.modules) - imported)]

    def decode(self, network: str, files: Sequence[bytes | None], rendering: Rendering) -> list[Input]:
        return self._embedders[network].decode(files, rendering)

    def embed_images(
        self, network: str, places: Sequence[int], precision: str, total: int, *chunks: list[Input]
    ) -> Embedded:
        """Embed the images at some `places` among those of the chunks. `total` is as for `Embedder.images`."""
        if self._pooled:  # a finished cell's prompts would stay in the GPU's memory
            self._switch_pooled(None)
        inputs = list(chain(*chunks))
        return self._embedders[network].images([inputs[place] for place in places], precision, total)

    def embed_texts(self, network: str, prompts: Sequence[str]) -> Embedded:
        return self._embedders[network].texts(prompts)

    def observe(
        self, network: str, precision: str, key: str, cell: Any, pairs: NDArray[np.int64], *chunks: list[Input]
    ) -> tuple[list[Observation], dict[int, str], str | None]:
        """Score images with the `PatchScoring` that has the arguments `cell`, and stays on the device under `key`.

        Return an observation for each question; or none, and why some images could not be decoded. Last comes any
        warning about the GPU's memory.
        """
        from tasks.model.patch_scoring import PatchScoring

        inputs = list(chain(*chunks))
        if rejected := {place: each for place, each in enumerate(inputs) if isinstance(each, str)}:
            return [], rejected, None
        with self._pooling:
            if self._pooled is None or self._pooled[0] != key:
                patches = partial(self._embedders[network].patches, precision=precision)
                scoring = PatchScoring(patches, self._device, **cell)
                self._switch_pooled((key, scoring))
            else:
                scoring = self._pooled[1]
            return scoring.observe(cast(list[NDArray[Any]], inputs), pairs), {}, scoring.fallback.notice

    def feasibility(self, settings: Settings, embeddings: Embeddings) -> Floats:
        """Compute a zero-shot cell's feasibility here: a Ray task could wait forever for the model's cores."""
        from tasks.model.vector_scoring import VectorScoring

        return VectorScoring(settings, embeddings, {}).feasibility()

    def close(self) -> None:
        for embedder in self._embedders.values():
            embedder.close()

    def _switch_pooled(self, pooled: "tuple[str, PatchScoring] | None") -> None:
        self._pooled = pooled
        for embedder in self._embedders.values():
            embedder.forget_memory_limits()
