"""The code that runs in Ray's workers: the encoder actor with its copy of a model's files, and the tasks."""

import importlib
import os
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ray
from threadpoolctl import ThreadpoolController

from orchestrator.cache.files import HashedFile
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.execution.computing import CellTask, Computed, Servers, compute_cell, time_limit
from orchestrator.execution.networks import LoadedNetworks, Network
from orchestrator.execution.resources import Node, live_nodes
from tasks.checkpoints.guard import content_digest
from tasks.embeddings import Embeddings, TextTable
from tasks.encoders.base import Weights
from tasks.encoders.interface import Profile
from tasks.errors import WeightsError
from tasks.hardware.cards import usable_cores
from tasks.images.decoding import Input, Rendering, model_input
from tasks.images.preprocess import Preprocess

if TYPE_CHECKING:
    import torch

_CHUNK = 32 << 20
_READING_SECONDS = 120.0  # a node that takes longer over a few files has a network disk that hangs
_servers = Servers()

Files = Sequence[HashedFile | bytes]
# Decoded images; or none, and the path of a file that this node does not have with the content that the driver hashed.
Decoded = tuple[list[Input], str | None]


@dataclass(frozen=True)
class WeightSender:
    """The driver's side of a transfer: a model's `weights`, and the size and modification time of each file."""

    weights: Weights
    stamps: Mapping[str, tuple[int, int] | None]

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(weights, {name: _stamp(path) for name, path in weights.files.items()})

    def is_here(self) -> bool:
        """Return whether this machine sees every file with the size and modification time that the driver saw."""
        return all(_stamp(path) == self.stamps[name] for name, path in self.weights.files.items())

    def digests(self) -> dict[str, str]:
        """Return each file's content hash, or raise a `WeightsError` if a file has changed during the run."""
        found = {name: content_digest(path) for name, path in self.weights.files.items()}
        if not self.is_here():
            raise WeightsError("its files changed during the run. Run again.")
        return found

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Yield `(file name, chunk)` for every file. A file's first chunk is empty, so empty files are sent too."""
        for name, path in self.weights.files.items():
            yield name, b""
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield name, chunk


class WeightReceiver:
    """A worker's side of a transfer: its copy of the files whose content hashes are `digests`."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests, self._folder = digests, Cache(cache_folder()).shipped / digest_of(dict(digests))[:32]
        self._staging = self._folder.with_name(f".{uuid.uuid4().hex}.part")

    def is_whole(self) -> bool:
        """Return whether the copy has every file, undamaged."""
        return all(content_digest(self._folder / name) == digest for name, digest in self._digests.items())

    def receive(self, name: str, chunk: bytes) -> None:
        """Append the next chunk to the file `name` in a staging folder."""
        (path := self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def complete(self, weights: Weights) -> Weights:
        """Move the received files into place, and return `weights` with the paths of the copies.

        Each file moves atomically, because another actor on the node may be doing the same.
        """
        if self._staging.exists():
            for name in self._digests:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staging / name).replace(self._folder / name)
            shutil.rmtree(self._staging)
            if not self.is_whole():
                raise WeightsError("its files changed on their way to a worker. Run again.")
        copies = {name: self._folder / name for name in weights.files}
        for path in copies.values():
            path.touch()  # pruning goes by this time
        return replace(weights, files=copies)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class EncoderActor:
    """A Ray actor that holds a pass's networks on one device.

    They are loaded by `load`, and not by the constructor, so that a loading error reaches the caller intact.
    """

    _receiver: WeightReceiver | None = None

    def __repr__(self) -> str:
        return "Encoder"

    def start(self, module: str) -> tuple[Node, str | None]:
        """Claim the device and import a model's `module`. Return the node, and why its GPU is unusable if it is."""
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Cache(cache_folder()).compiled))
        context = ray.get_runtime_context()
        node = next(node for node in live_nodes() if node.id == context.get_node_id())
        device, problem = _claim_device()
        cores = min(node.cpus, usable_cores()) or usable_cores()
        self._threads = max(int(context.get_assigned_resources().get("CPU", 0)) or cores // max(node.gpus, 1), 1)
        self._loaded = LoadedNetworks(device, self._threads)
        importlib.import_module(module)
        return node, problem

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

    def load(self, network: Network) -> tuple[Profile, list[str]]:
        """Load a network, from this node's copy of its files if it has been sent one."""
        if self._receiver:
            network, self._receiver = network._replace(weights=self._receiver.complete(network.weights)), None
        return self.call("load", network)

    def decode(self, network: str, rendering: Rendering, files: Files) -> Decoded:
        """Decode images in the model's own process."""
        contents, missing = _read(files)
        return self.call("decode", network, contents, rendering), missing

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `LoadedNetworks`."""
        _claim_threads(self._threads)  # each of the actor's threads has a setting of its own
        return getattr(self._loaded, method)(*arguments)


def decode_files(recipe: Preprocess, rendering: Rendering, files: Files) -> Decoded:
    """Decode and resize images on one core, as bytes for the actor of a GPU."""
    if recipe.by_torch:
        _claim_threads(1)
    contents, missing = _read(files)
    return [model_input(content, rendering, recipe.levels) for content in contents], missing


def _read(files: Files) -> tuple[list[bytes], str | None]:
    """Return the content of each file; or none, and the path of the first that cannot be read as it was hashed."""
    readers, contents = ThreadPoolExecutor(4), list[bytes]()  # a network disk answers several readers at once
    found = readers.map(lambda file: file if isinstance(file, bytes) else file.read(), files, timeout=_READING_SECONDS)
    readers.shutdown(wait=False)
    with suppress(TimeoutError):
        contents.extend(takewhile(lambda content: content is not None, found))
    if len(contents) == len(files):
        return contents, None
    return [], next(file.path for file in files[len(contents) :] if isinstance(file, HashedFile))


def run_cell(task: CellTask, threads: int, seconds: float, embeddings: Embeddings, *tables: TextTable) -> Computed:
    """Compute a cell on so many `threads`, within so many `seconds`.

    `tables` has the vectors of its prompts, as Ray resolves object references only if they are top-level arguments.
    """
    texts = dict(zip(task.tables, tables, strict=True))
    if task.code and not ray.get_gpu_ids():  # the worker of a GPU runs one cell in any case
        return _servers.compute(task, embeddings, texts, max(threads, 1), seconds)
    _claim_threads(threads)
    device, problem = _claim_device()
    with time_limit(seconds):
        computed = compute_cell(task, embeddings, texts, device)
    return computed._replace(notice=f"ran on a CPU, as {problem}") if problem else computed


def _claim_threads(threads: int) -> None:
    """Limit torch and BLAS to `threads` threads, the number that Ray gave this worker."""
    from tasks.hardware.devices import use_threads

    use_threads(max(threads, 1))
    _libraries().limit(limits=max(threads, 1), user_api="blas")


def _claim_device() -> tuple["torch.device", str | None]:
    """Return the device to compute on, and the reason if that is the CPU although Ray gave this worker a GPU."""
    import torch

    from tasks.hardware.devices import gpu_problem

    if not ray.get_gpu_ids():
        return torch.device("cpu"), None
    if problem := gpu_problem():  # Ray only counts GPUs, so check that torch can use this one
        return torch.device("cpu"), f"torch cannot use a GPU of {socket.gethostname()}: {problem}"
    return torch.device("cuda"), None


@cache
def _libraries() -> ThreadpoolController:
    """Return the controller of native thread pools. NumPy's BLAS has threads that torch's setting does not limit."""
    return ThreadpoolController()
