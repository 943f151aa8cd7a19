"""The encoder actor. torch is imported in its process, and never in the driver."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from numpy.typing import NDArray

from orchestrator.execution.resources import live_nodes
from orchestrator.execution.shipping import Delivery, Parcel
from orchestrator.execution.workers import claim_device
from tasks.cells.inputs import Embeddings, Settings
from tasks.encoders.base import EncoderSpec
from tasks.encoders.interface import Embedded, Mode, Profile
from tasks.memory import importing
from tasks.metrics.observations import Observation
from tasks.metrics.threshold import Thresholds

if TYPE_CHECKING:
    from tasks.cells.pooled import PooledCell
    from tasks.encoders.running.embedder import Embedder


@dataclass(frozen=True)
class PooledWork:
    """A reference to the `arguments` of a `PooledCell`. An actor fetches them when it first sees their `key`."""

    key: str
    arguments: Any


class EncoderActor:
    """One model on one device. It is loaded by a call, from which an error reaches the caller whole."""

    _embedder: "Embedder"
    _profile: Profile

    def __init__(self, name: str, spec: EncoderSpec, parcel: Parcel) -> None:
        self._name, self._spec, self._parcel = name, spec, parcel
        self._delivery: Delivery | None = None
        self._pooled: tuple[str, PooledCell] | None = None
        self._scoring, self._threads = threading.Lock(), 1

    def __repr__(self) -> str:
        return f"Encoder[{self._name}]"

    def sees_files(self) -> bool:
        return self._parcel.is_here()

    def has_copy(self, digests: Mapping[str, str | None]) -> bool:
        self._delivery = Delivery(digests)
        return self._delivery.is_whole()

    def receive(self, name: str, chunk: bytes) -> None:
        assert self._delivery is not None
        self._delivery.receive(name, chunk)

    @importing()
    def load(self) -> str:
        """Load the model, and return the node's id."""
        import torch

        from tasks.encoders.running.embedder import Embedder

        context, weights = ray.get_runtime_context(), self._parcel.weights
        weights = self._delivery.complete(weights) if self._delivery else weights
        node = next(node for node in live_nodes() if node.id == context.get_node_id())
        # On a GPU it holds no core, and decodes with that GPU's share of them.
        self._threads = max(int(context.get_assigned_resources().get("CPU", 0)) or node.cpus // max(node.gpus, 1), 1)
        device = torch.device(claim_device(self._threads))
        self._embedder = Embedder(self._spec.load(weights, device), device, self._threads)
        self._profile = self._embedder.profile()
        return node.id

    def profile(self) -> Profile:
        return self._profile

    def choose_mode(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> Mode:
        return self._ready().choose_mode(modes, samples)

    def images(self, files: Sequence[bytes], mode: Mode, images_left: int) -> Embedded:
        return self._ready().images(files, mode, images_left)

    def texts(self, prompts: Sequence[str]) -> Embedded:
        return self._ready().texts(prompts)

    def observe(
        self, files: Sequence[bytes], true_pairs: NDArray[np.int64], mode: Mode, work: PooledWork
    ) -> tuple[list[Observation], dict[int, str]]:
        """Each evaluation's observation of some images; or none, and the images that could not be decoded."""
        import torch

        from tasks.cells.pooled import PooledCell

        embedder = self._ready()
        with torch.inference_mode():
            patches, rejected = embedder.patches(files, mode)
            if rejected:
                return [], rejected
            with self._scoring:
                if self._pooled is None or self._pooled[0] != work.key:
                    self._pooled = None  # two cells' prompts may not fit
                    self._pooled = work.key, PooledCell(**ray.get(work.arguments), device=embedder.device)
                return self._pooled[1].observe(patches, true_pairs), {}

    def thresholds(self, settings: Settings, embeddings: Embeddings) -> Thresholds:
        """Those of a zero-shot cell. A task could not find them: this actor may hold every core meanwhile."""
        import torch

        from tasks.cells.recogniser import thresholds_of
        from tasks.cells.state import CellState

        cell = CellState(settings, embeddings, {}, self._ready().device)
        return thresholds_of(cell, torch.ones(cell.labels.shape, dtype=torch.bool))

    def _ready(self) -> "Embedder":
        claim_device(self._threads)  # each of the actor's threads has a setting of its own
        return self._embedder
