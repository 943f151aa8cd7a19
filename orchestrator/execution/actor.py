"""The Ray actor that runs an encoder. torch is imported in the actor's process, and never in the driver."""

import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from numpy.typing import NDArray

from orchestrator.execution.image_transfer import Files, NotShared, read_files
from orchestrator.execution.resources import live_nodes
from orchestrator.execution.weight_transfer import WeightReceiver, WeightSender
from orchestrator.execution.workers import claim_device, claim_threads
from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec
from tasks.encoders.interface import Embedded, Mode, Profile
from tasks.hardware.cores import usable_cores
from tasks.images.rendering import Rendering
from tasks.memory import collector_paused
from tasks.metrics.bootstrap import Floats
from tasks.metrics.observations import Observation
from tasks.study.settings import Settings

if TYPE_CHECKING:
    import torch

    from tasks.encoders.running.embedder import Embedder
    from tasks.model.patch_scoring import PatchScoring


@dataclass(frozen=True)
class PooledWork:
    """The inputs of a cell that pools patch embeddings, as they are sent to an actor.

    `arguments` is a Ray object reference to the arguments of a `PooledCell`. An actor fetches them only when `key`
    differs from the key of the cell that it holds.
    """

    key: str
    arguments: Any


@dataclass(frozen=True)
class Loaded:
    """An actor's report after loading its model.

    Attributes:
        node: The id of the actor's Ray node.
        problem: Why the actor could not use the GPU that Ray gave it, or None.
        concerns: Warnings about the model, for the user.
    """

    node: str
    problem: str | None
    concerns: Sequence[str]


class EncoderActor:
    """A Ray actor that holds one model on one device.

    The model is loaded by `load`, not by the constructor, so that a loading error reaches the caller intact.
    """

    _embedder: "Embedder"
    _profile: Profile

    def __init__(self, name: str, spec: EncoderSpec, sender: WeightSender) -> None:
        self._name, self._spec, self._sender = name, spec, sender
        self._receiver: WeightReceiver | None = None
        self._pooled: tuple[str, PatchScoring] | None = None
        self._switching, self._threads = threading.Lock(), 1

    def __repr__(self) -> str:
        return f"Encoder[{self._name}]"

    def sees_files(self) -> bool:
        """Return whether this node sees the same model files as the driver."""
        return self._sender.is_here()

    def has_copy(self, digests: Mapping[str, str]) -> bool:
        """Prepare to receive the model files with these hashes, and return whether this node has a copy already."""
        self._receiver = WeightReceiver(digests)
        return self._receiver.is_whole()

    def receive(self, name: str, chunk: bytes) -> None:
        """Append a chunk to this node's copy of the model file `name`."""
        assert self._receiver is not None
        self._receiver.receive(name, chunk)

    @collector_paused()
    def load(self, both_poolings: bool) -> Loaded:
        """Load the model. With `both_poolings`, it also embeds images in the pooling that it does not use."""
        from tasks.encoders.running.embedder import Embedder

        context, weights = ray.get_runtime_context(), self._sender.weights
        weights = self._receiver.complete(weights) if self._receiver else weights
        node = next(node for node in live_nodes() if node.id == context.get_node_id())
        device, problem = claim_device()
        cores = min(node.cpus, usable_cores()) or usable_cores()
        if device.type == "cuda":
            # A GPU actor reserves no core. Its threads decode only as fast as the GPU takes images, so they run on
            # spare CPU time.
            self._threads = cores
        else:
            self._threads = max(int(context.get_assigned_resources().get("CPU", 0)) or cores // max(node.gpus, 1), 1)
        claim_threads(self._threads)
        imported = set(sys.modules)
        encoder = self._spec.load(weights, device)
        if both_poolings:
            encoder.offer_other_pooling()
        self._embedder = Embedder(encoder, device, self._threads)
        self._profile = self._embedder.profile()
        return Loaded(node.id, problem, list(self._spec.concerns(weights, set(sys.modules) - imported)))

    def profile(self) -> Profile:
        return self._profile

    def choose_mode(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> Mode:
        return self._ready().choose_mode(modes, samples)

    def images(self, files: Files, mode: Mode, images_left: int, rendering: Rendering) -> Embedded | NotShared:
        if isinstance(contents := read_files(files), NotShared):
            return contents
        if self._pooled:  # a finished cell's prompts would stay in the GPU's memory
            self._pooled = None
            self._embedder.forget_memory_limits()
        return self._ready().images(contents, mode, images_left, rendering)

    def texts(self, prompts: Sequence[str]) -> Embedded:
        return self._ready().texts(prompts)

    def observe(
        self, files: Files, true_pairs: NDArray[np.int64], mode: Mode, rendering: Rendering, work: PooledWork
    ) -> tuple[list[Observation], dict[int, str], str | None] | NotShared:
        """Return the values of `PatchScoring.observe`, followed by any warning about the GPU's memory."""
        from tasks.model.patch_scoring import PatchScoring, PooledCell

        def make_cell(device: "torch.device") -> PooledCell:
            return PooledCell(**ray.get(work.arguments), device=device)

        if isinstance(contents := read_files(files), NotShared):
            return contents
        embedder = self._ready()
        with self._switching:
            if self._pooled is None or self._pooled[0] != work.key:
                embedder.forget_memory_limits()
                patches = partial(embedder.patches, mode=mode, rendering=rendering)
                self._pooled = work.key, PatchScoring(make_cell, patches, embedder.device)
            scoring = self._pooled[1]
        return *scoring.observe(contents, true_pairs), scoring.fallback.notice

    def feasibility(self, settings: Settings, embeddings: Embeddings) -> Floats:
        """Compute a zero-shot cell's feasibility here: a Ray task could wait forever for this actor's cores."""
        from tasks.model.vector_scoring import VectorScoring

        self._ready()
        return VectorScoring(settings, embeddings, {}).feasibility()

    def _ready(self) -> "Embedder":
        """Set the calling thread's limit on compute threads, and return the embedder."""
        claim_threads(self._threads)  # each of the actor's threads has a setting of its own
        return self._embedder
