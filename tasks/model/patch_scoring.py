"""A zero-shot cell whose scores need the images' patches, and so is computed where the model is."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tasks.blocks import block_limit
from tasks.datasets.labels import PromptKind
from tasks.embeddings import Texts
from tasks.errors import NumericalError
from tasks.hardware.fallback import MemoryFallback
from tasks.metrics.bootstrap import Flags
from tasks.metrics.observations import Observation, join
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.pooled import PooledScorer, pooled_scores
from tasks.scoring.scorer import Scorer, guess_objects
from tasks.study.settings import Evaluation


class PooledCell:
    """The prompts of some evaluations, on a device. Each candidate's text pools the patches, and no label does.

    Each of the `questions` is an evaluation, with the `(A, O)` pairs that compete in it.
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
        """Each question's observation of `(n, M, d)` patches. `true_pairs` only pick a score for the summary."""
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
    """Takes image files to a pooled cell's observations, and goes on if the GPU's memory runs out.

    Args:
        make_cell: Puts the cell on a device.
        patches_of: Gives the patches of the files that can be decoded, and why each other cannot.
        device: Where the model is.
    """

    def __init__(
        self,
        make_cell: Callable[[torch.device], PooledCell],
        patches_of: Callable[[Sequence[bytes]], tuple[Tensor, dict[int, str]]],
        device: torch.device,
    ) -> None:
        self._make_cell, self._patches_of, self.fallback = make_cell, patches_of, MemoryFallback(device)
        self._cell: PooledCell | None = None
        self._turn = threading.Lock()  # one caller scores while another decodes

    @torch.inference_mode()
    def observe(
        self, files: Sequence[bytes], true_pairs: NDArray[np.int64]
    ) -> tuple[list[Observation], dict[int, str]]:
        """Return each question's observation of some images; or none, and the images that could not be decoded."""

        def attempt(device: torch.device) -> tuple[list[Observation], dict[int, str]]:
            with self._turn:
                if self._cell is None or self._cell.device != device:
                    self._cell = None  # its prompts leave the GPU before any patches are made
                    self._cell = self._make_cell(device)
                cell = self._cell
            parts, rejected, step = [], dict[int, str](), block_limit(len(files))
            for start in range(0, len(files), step):
                patches, flaws = self._patches_of(files[start : start + step])
                rejected |= {start + place: why for place, why in flaws.items()}
                if not rejected:
                    with self._turn:
                        parts.append(cell.observe(patches.to(device), true_pairs[start : start + step]))
            return [] if rejected else [join(each) for each in zip(*parts, strict=True)], rejected

        return self.fallback.run(attempt)
