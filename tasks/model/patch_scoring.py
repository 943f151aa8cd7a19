"""Scoring zero-shot cells that need the images' patch embeddings. This runs in the process that holds the model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Texts
from tasks.errors import NumericalError
from tasks.hardware.devices import MemoryFallback
from tasks.matrices import block_limit
from tasks.metrics.bootstrap import Flags
from tasks.metrics.observations import Observation, join
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.pooled import PooledScorer, pooled_scores
from tasks.scoring.scorer import Scorer, guess_objects
from tasks.study.settings import Evaluation


class PooledCell:
    """The prompts of a zero-shot cell, held on a device and ready to score patches.

    An image's patches are pooled separately for each candidate's prompt. The true label plays no part in the pooling.

    Args:
        seen: `(A, O)` whether a pair has a training image.
        questions: Each evaluation, with the `(A, O)` mask of the pairs that compete in it.
        texts: The prompts' embeddings.
        device: The device to score on.
    """

    def __init__(
        self, seen: Flags, questions: Sequence[tuple[Evaluation, Flags]], texts: Texts, device: torch.device
    ) -> None:
        def tensor(array: NDArray[np.generic]) -> Tensor:
            return torch.tensor(array, device=device)

        self.device = device
        self._questions, self._seen = [(evaluation, tensor(mask)) for evaluation, mask in questions], tensor(seen)
        self._numbers = {kind: tensor(table.numbers) for kind, table in texts.items()}
        self._queries = {kind: normalize(tensor(table.vectors), dim=1) for kind, table in texts.items()}

    def observe(self, patches: Tensor, true_pairs: NDArray[np.int64]) -> list[Observation]:
        """Score the `(n, M, d)` patches of `n` images, and return one observation for each question.

        The `(n,)` `true_pairs` affect no score. They only select which score is recorded as the true pair's.
        """
        if not patches.isfinite().all():
            raise NumericalError("an image's patches are not finite; check the model's weights")
        concepts: dict[PromptKind, Tensor] = {
            kind: pooled_scores(patches, queries) for kind, queries in self._queries.items() if kind != "pair"
        }
        pairs = torch.tensor(true_pairs, device=patches.device)

        def observed(evaluation: Evaluation, candidates: Tensor) -> Observation:
            if not evaluation.task_entry.predicts_pairs:
                return guess_objects(concepts["obj"], pairs)
            scorer: Scorer = PooledScorer(patches, self._pair_queries)
            if evaluation.method_entry.prompts == "concepts":
                scorer = AdditiveScorer(concepts["attr"], concepts["obj"])
            return scorer.summarise(pairs, self._seen, candidates, k=evaluation.k)

        return [observed(*question) for question in self._questions]

    def _pair_queries(self, pairs: Tensor) -> Tensor:
        queries = self._queries["pair"]
        return queries if len(pairs) == len(queries) else queries[torch.searchsorted(self._numbers["pair"], pairs)]


class PatchScoring:
    """Scores decoded images with a `PooledCell`, and recovers if the GPU runs out of memory.

    Args:
        make_cell: A function that builds the cell on a given device.
        patches_of: A function that returns the patches of some decoded images.
        device: The device that holds the model.
    """

    def __init__(
        self,
        make_cell: Callable[[torch.device], PooledCell],
        patches_of: Callable[[Sequence[NDArray[Any]]], Tensor],
        device: torch.device,
    ) -> None:
        self._make_cell, self._patches_of, self.fallback = make_cell, patches_of, MemoryFallback(device)
        self._cell: PooledCell | None = None

    @torch.inference_mode()
    def observe(self, images: Sequence[NDArray[Any]], true_pairs: NDArray[np.int64]) -> list[Observation]:
        """Return one observation of the images for each question. Only one thread at a time may call this."""

        def attempt(device: torch.device) -> list[Observation]:
            if self._cell is None or self._cell.device != device:
                self._cell = None  # free the old cell's GPU memory first
                self._cell = self._make_cell(device)
            step = block_limit(len(images))
            blocks = (slice(start, start + step) for start in range(0, len(images), step))
            parts = [self._cell.observe(self._patches_of(images[rows]).to(device), true_pairs[rows]) for rows in blocks]
            return [join(each) for each in zip(*parts, strict=True)]

        return self.fallback.run(attempt)
