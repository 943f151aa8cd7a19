"""What runs in Ray's worker processes. torch is imported there, and never in the driver."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import ray
from numpy.typing import NDArray

from tasks.catalog import PromptKind
from tasks.cells.inputs import Embeddings, Evaluation, Settings, TextTable
from tasks.datasets.labels import Split
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Embedded, Mode, Profile
from tasks.memory import reuse_freed_memory
from tasks.metrics import Result
from tasks.metrics.observations import Observation

if TYPE_CHECKING:
    from tasks.cells.pooled import PooledCell
    from tasks.encoders.running.embedder import Embedder


@dataclass(frozen=True)
class PooledWork:
    """A reference to the `arguments` of a `PooledCell`. An actor fetches them when it first sees their `key`."""

    key: str
    arguments: Any


def _claim_device(threads: int) -> str:
    """Use what Ray gave this worker, and no more."""
    import torch

    from tasks.encoders.running.threads import use_threads

    reuse_freed_memory()
    use_threads(max(threads, 1))
    # Ray's GPUs are only numbers, so torch has the last word.
    return "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"


class EncoderActor:
    """One model on one device. It is loaded at the first call, where an error reaches the caller whole."""

    def __init__(self, name: str, spec: EncoderSpec, weights: Weights, threads: int) -> None:
        self._name, self._spec, self._weights, self._threads = name, spec, weights, threads
        self._loaded: tuple[Embedder, Profile] | None = None
        self._pooled: tuple[str, PooledCell] | None = None
        self._loading, self._scoring = threading.Lock(), threading.Lock()

    def __repr__(self) -> str:
        return f"Encoder[{self._name}]"

    def profile(self) -> Profile:
        return self._load()[1]

    def choose_mode(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> Mode:
        return self._load()[0].choose_mode(modes, samples)

    def images(self, files: Sequence[bytes], mode: Mode, images_left: int) -> Embedded:
        return self._load()[0].images(files, mode, images_left)

    def texts(self, prompts: Sequence[str]) -> Embedded:
        return self._load()[0].texts(prompts)

    def observe(
        self, files: Sequence[bytes], true_pairs: NDArray[np.int64], mode: Mode, work: PooledWork
    ) -> tuple[list[Observation], dict[int, str]]:
        """Each evaluation's observation of some images; or none, and the images that could not be decoded."""
        import torch

        from tasks.cells.pooled import PooledCell

        embedder = self._load()[0]
        with torch.inference_mode():
            patches, rejected = embedder.patches(files, mode)
            if rejected:
                return [], rejected
            with self._scoring:
                if self._pooled is None or self._pooled[0] != work.key:
                    self._pooled = None  # two cells' prompts may not fit
                    self._pooled = work.key, PooledCell(**ray.get(work.arguments), device=embedder.device)
                return self._pooled[1].observe(patches, true_pairs), {}

    def _load(self) -> tuple["Embedder", Profile]:
        import torch

        from tasks.encoders.running.embedder import Embedder

        with self._loading:
            device = torch.device(_claim_device(self._threads))  # for each of the actor's threads
            if self._loaded is None:
                embedder = Embedder(self._spec.load(self._weights, device), device, self._threads)
                self._loaded = embedder, embedder.profile()
            return self._loaded


def run_cell(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    split: Split,
    embeddings: Embeddings,
    threads: int,
    **texts: TextTable,
) -> tuple[list[Result], float]:
    """A cell's results, and the seconds that they took. Ray fetches only arguments, so each table of texts is one."""
    from tasks.cells.evaluate import evaluate_cell

    device, began = _claim_device(threads), time.perf_counter()
    tables = {cast(PromptKind, kind): table for kind, table in texts.items()}
    return evaluate_cell(
        settings, evaluations, embeddings, tables, split=split, device=device
    ), time.perf_counter() - began
