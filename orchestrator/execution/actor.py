"""The Ray actor that runs an encoder. torch is imported in the actor's process, and never in the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.image_transfer import Files, NotShared, read_files
from orchestrator.execution.loaded_model import LoadedModel, Model
from orchestrator.execution.resources import live_nodes
from orchestrator.execution.weight_transfer import WeightReceiver, WeightSender
from orchestrator.execution.workers import claim_device, claim_threads
from tasks.hardware.cores import usable_cores
from tasks.memory import collector_paused


@dataclass(frozen=True)
class Loaded:
    """An actor's report after loading a model.

    Attributes:
        node: The id of the actor's Ray node.
        problem: Why the actor could not use the GPU that Ray gave it, or None.
        concerns: Warnings about the model, for the user.
    """

    node: str
    problem: str | None
    concerns: Sequence[str]


class EncoderActor:
    """A Ray actor that holds some models on one device.

    A model is loaded by `load`, not by the constructor, so that a loading error reaches the caller intact.
    """

    def __init__(self, label: str) -> None:
        self._label, self._threads = label, 1
        self._receiver: WeightReceiver | None = None
        self._models: dict[str, LoadedModel] = {}

    def __repr__(self) -> str:
        return f"Encoder[{self._label}]"

    def is_alive(self) -> bool:
        return True

    def sees_files(self, sender: WeightSender) -> bool:
        """Return whether this node sees the same files of a model as the driver."""
        return sender.is_here()

    def has_copy(self, digests: Mapping[str, str]) -> bool:
        """Prepare to receive the next model's files, by their hashes. Return whether this node has a copy already."""
        self._receiver = WeightReceiver(digests)
        return self._receiver.is_whole()

    def receive(self, name: str, chunk: bytes) -> None:
        """Append a chunk to this node's copy of the model file `name`."""
        assert self._receiver is not None
        self._receiver.receive(name, chunk)

    @collector_paused()
    def load(self, model: Model) -> Loaded:
        """Load a model, from this node's copy of its files if it has been sent one."""
        if self._receiver:
            model, self._receiver = model._replace(weights=self._receiver.complete(model.weights)), None
        context = ray.get_runtime_context()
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
        self._models[model.name] = loaded = LoadedModel(model, device, self._threads, self._models)
        return Loaded(node.id, problem, loaded.concerns)

    def answer(self, model: str, method: str, files: Files | None, *arguments: Any) -> Any:
        """Call a method of a `LoadedModel`, first with the content of any `files`; or return `NotShared`."""
        if files is not None:
            if isinstance(contents := read_files(files), NotShared):
                return contents
            arguments = contents, *arguments
        claim_threads(self._threads)  # each of the actor's threads has a setting of its own
        return getattr(self._models[model], method)(*arguments)


def fetch(reference: Any) -> Any:
    """Return an object of Ray's object store."""
    return ray.get(reference)
