"""The Ray actor that runs an encoder. torch is imported in the actor's process, and never in the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.image_transfer import Files, NotShared, read_files
from orchestrator.execution.loaded_model import LoadedModel
from orchestrator.execution.resources import live_nodes
from orchestrator.execution.weight_transfer import WeightReceiver, WeightSender
from orchestrator.execution.workers import claim_device, claim_threads
from tasks.encoders.base import EncoderSpec
from tasks.hardware.cores import usable_cores
from tasks.memory import collector_paused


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

    def __init__(self, name: str, spec: EncoderSpec, sender: WeightSender) -> None:
        self._name, self._spec, self._sender = name, spec, sender
        self._receiver: WeightReceiver | None = None
        self._model, self._threads = LoadedModel(), 1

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
        return Loaded(node.id, problem, self._model.load_on(device, self._threads, self._spec, weights, both_poolings))

    def answer(self, method: str, files: Files | None, *arguments: Any) -> Any:
        """Call a method of the `LoadedModel`, first with the content of any `files`; or return `NotShared`."""
        if files is not None:
            if isinstance(contents := read_files(files), NotShared):
                return contents
            arguments = contents, *arguments
        claim_threads(self._threads)  # each of the actor's threads has a setting of its own
        return getattr(self._model, method)(*arguments)


def fetch(reference: Any) -> Any:
    """Return an object of Ray's object store."""
    return ray.get(reference)
