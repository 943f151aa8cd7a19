"""What runs in Ray's worker processes. torch is imported there, and never in the driver."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

import ray

from tasks.catalog import PromptKind
from tasks.cells.inputs import Embeddings, Evaluation, Settings, TextTable
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Embedded, Mode, Profile
from tasks.memory import reuse_freed_memory
from tasks.metrics import Metrics

if TYPE_CHECKING:
    from tasks.encoders.embedder import Embedder


def _claim_device(threads: int) -> str:
    """Use what Ray gave this worker, and no more."""
    import torch

    reuse_freed_memory()
    torch.set_num_threads(max(threads, 1))
    # Ray's GPUs are only numbers, so torch has the last word.
    return "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"


class EncoderActor:
    """One model on one device. It is loaded at the first call, where an error reaches the caller whole."""

    def __init__(self, name: str, spec: EncoderSpec, weights: Weights, threads: int) -> None:
        self._name, self._spec, self._weights, self._threads = name, spec, weights, threads

    def __repr__(self) -> str:
        return f"Encoder[{self._name}]"

    def profile(self) -> Profile:
        return self._embedder.profile()

    def images(self, files: Sequence[bytes], mode: Mode) -> Embedded:
        return self._embedder.images(files, mode)

    @cached_property
    def _embedder(self) -> "Embedder":
        import torch

        from tasks.encoders.embedder import Embedder

        device = torch.device(_claim_device(self._threads))
        return Embedder(self._spec.load(self._weights, device), device)


def run_cell(
    settings: Settings, evaluations: Sequence[Evaluation], embeddings: Embeddings, threads: int, **texts: TextTable
) -> tuple[list[Metrics], float]:
    """A cell's metrics, and the seconds that they took. Ray fetches only arguments, so each table of texts is one."""
    from tasks.cells.evaluate import evaluate_cell

    device, began = _claim_device(threads), time.perf_counter()
    tables = {cast(PromptKind, kind): table for kind, table in texts.items()}
    return evaluate_cell(settings, evaluations, embeddings, tables, device=device), time.perf_counter() - began
