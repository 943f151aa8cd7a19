"""The code that runs in Ray's workers: the encoder actor with its copy of a model's files, and the tasks."""

import importlib
import os
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import ray

from orchestrator.cache.files import File, HashedFile, content_of
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.execution.computing import CellProcess, CellTask, Computed
from orchestrator.execution.networks import LoadedNetworks
from orchestrator.execution.resources import Node, live_nodes
from tasks.checkpoints.guard import content_digest
from tasks.embeddings import Embeddings, TextTable
from tasks.encoders.base import Weights
from tasks.hardware.cards import usable_cores
from tasks.images.decoding import Input, Rendering, model_input
from tasks.images.preprocess import Preprocess
from tasks.isolation import capturing, time_limit

_READING_SECONDS = 120.0  # a node that takes longer over a few files has a network disk that hangs

# Decoded images; or none, and the path of a file that this node does not have with the content that the driver hashed.
Decoded = tuple[list[Input], str | None]


def file_stamps(weights: Weights) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each of a model's files that this machine sees."""
    found = {name: path.stat() for name, path in weights.files.items() if os.access(path, os.R_OK)}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}


class EncoderActor:
    """A Ray actor that holds a pass's networks on one device.

    They are loaded by a `call`, and not by the constructor, so that a loading error reaches the caller intact.
    """

    def __init__(self) -> None:
        self._partial_name = f".{uuid.uuid4().hex}.part"

    def __repr__(self) -> str:
        return "Encoder"

    def start(self, module: str) -> tuple[Node, str | None]:
        """Claim the device and import a model's `module`. Return the node, and why its GPU is unusable if it is."""
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Cache(cache_folder()).compiled))
        context = ray.get_runtime_context()
        node = next(node for node in live_nodes() if node.id == context.get_node_id())
        cores = min(node.cpus, usable_cores()) or usable_cores()
        self._threads = max(int(context.get_assigned_resources().get("CPU", 0)) or cores // max(node.gpus, 1), 1)
        self._loaded = LoadedNetworks(self._threads)
        problem = self._loaded.claim_device(bool(ray.get_gpu_ids()))
        importlib.import_module(module)
        return node, problem

    def find_files(self, weights: Weights, stamps: Mapping[str, tuple[int, int]]) -> tuple[Weights, list[str]]:
        """Return `weights` with the paths that this node is to read, and the names of the files to `receive` first.

        Unless it sees the files with the driver's `stamps`, it reads copies. Loading checks the content of either.
        """
        if file_stamps(weights) == stamps:
            return weights, []
        folder = Cache(cache_folder()).shipped / digest_of(dict(weights.digests))[:32]
        copies = {name: folder / name for name in weights.files}
        lacking = [name for name, path in copies.items() if content_digest(path) != weights.digests[name]]
        for name in copies.keys() - lacking:
            copies[name].touch()  # pruning goes by this time
        return replace(weights, files=copies), lacking

    def receive(self, path: Path, chunk: bytes) -> None:
        """Append a chunk to the copy of a file. The last chunk is empty, and moves the whole copy to `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(self._partial_name).open("ab") as file:
            file.write(chunk)
        if not chunk:
            path.with_name(self._partial_name).replace(path)

    def decode(self, network: str, rendering: Rendering, files: Sequence[File]) -> Decoded:
        """Decode images in the model's own process."""
        contents, missing = _read(files)
        return self.call("decode", network, contents, rendering), missing

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `LoadedNetworks`."""
        from tasks.hardware.devices import limit_threads

        limit_threads(self._threads)  # each of the actor's threads has a setting of its own
        return self._loaded.call(method, *arguments)


def decode_files(recipe: Preprocess, rendering: Rendering, files: Sequence[File]) -> Decoded:
    """Decode and resize images on one core, as bytes for the actor of a GPU."""
    if recipe.by_torch:
        from tasks.hardware.devices import limit_threads

        limit_threads(1)
    contents, missing = _read(files)
    return [model_input(content, rendering, recipe.levels) for content in contents], missing


def _read(files: Sequence[File]) -> tuple[list[bytes | None], str | None]:
    """Return the content of each file; or none, and the path of the first that cannot be read as it was hashed."""
    readers, contents = ThreadPoolExecutor(4), list[bytes | None]()  # a network disk answers several readers at once
    with suppress(TimeoutError):
        contents.extend(readers.map(content_of, files, timeout=_READING_SECONDS))
    readers.shutdown(wait=False)
    for file, content in zip_longest(files, contents):
        if content is None and isinstance(file, HashedFile):
            return [], file.path
    return contents, None


def run_cell(task: CellTask, threads: int, seconds: float, embeddings: Embeddings, *tables: TextTable) -> Computed:
    """Compute a cell on so many `threads`, within so many `seconds`.

    `tables` has the vectors of its prompts, as Ray resolves object references only if they are top-level arguments.
    """
    texts = dict(zip(task.tables, tables, strict=True))
    if task.code and not ray.get_gpu_ids():  # the worker of a GPU runs one cell in any case
        with closing(CellProcess(task, threads, seconds)) as process:
            return process.compute(embeddings, texts)
    from tasks.hardware.devices import choose_device, limit_threads

    limit_threads(threads)
    device, problem = choose_device(use_gpu=bool(ray.get_gpu_ids()))
    with time_limit(seconds, "--cell-timeout"), capturing() as output:
        computed = task.compute(embeddings, texts, device)
    notice = f"ran on a CPU, as {problem}" if problem else computed.notice
    return computed._replace(notice=notice, printed=output.getvalue() if task.code else "")
