"""A zero-shot cell whose scores need the images' patches, and so is computed where the model is."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tasks.catalog import METHODS, PromptKind
from tasks.cells.inputs import Evaluation, Texts
from tasks.errors import NumericalError
from tasks.metrics.bootstrap import Flags
from tasks.metrics.observations import Observation
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.pooled import PooledScorer, pooled_scores
from tasks.scoring.scorer import Scorer, guess_objects


class PooledCell:
    """The prompts of some evaluations, on a device. Each candidate's text pools the patches, and no label does.

    Each of the `questions` is an evaluation, with the `(A, O)` pairs that compete in it.
    """

    def __init__(
        self, seen: Flags, questions: Sequence[tuple[Evaluation, Flags]], texts: Texts, device: torch.device
    ) -> None:
        def tensor(array: NDArray[np.generic]) -> Tensor:
            return torch.tensor(array, device=device)

        self._questions, self._seen = [(evaluation, tensor(mask)) for evaluation, mask in questions], tensor(seen)
        self._numbers = {kind: tensor(table.numbers) for kind, table in texts.items()}
        self._queries = {kind: normalize(tensor(table.vectors), dim=1) for kind, table in texts.items()}

    def observe(self, patches: Tensor, true_pairs: NDArray[np.int64]) -> list[Observation]:
        """Each question's observation of `(n, M, d)` patches. `true_pairs` only pick a score for the summary."""
        if not patches.isfinite().all():
            raise NumericalError("an image's patches are not finite; check the model's weights")
        concepts: dict[PromptKind, Tensor] = {
            kind: pooled_scores(patches, queries) for kind, queries in self._queries.items() if kind != "pair"
        }
        pairs = torch.tensor(true_pairs, device=patches.device)

        def observed(evaluation: Evaluation, candidates: Tensor) -> Observation:
            if evaluation.world is None:
                return guess_objects(concepts["obj"], pairs)
            scorer: Scorer = PooledScorer(patches, self._pair_queries)
            if METHODS[str(evaluation.method)].object_term:
                scorer = AdditiveScorer(concepts["attr"], concepts["obj"])
            return scorer.summarise(pairs, self._seen, candidates, k=evaluation.k)

        return [observed(*question) for question in self._questions]

    def _pair_queries(self, pairs: Tensor) -> Tensor:
        queries = self._queries["pair"]
        return queries if len(pairs) == len(queries) else queries[torch.searchsorted(self._numbers["pair"], pairs)]
