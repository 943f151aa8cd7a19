"""Zero-shot scores from images' patches, as Talk2DINO gives them. This runs in the process that holds the model."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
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
from tasks.matrices import block_limit, row_blocks, true_float32
from tasks.metrics.bootstrap import Flags
from tasks.metrics.observations import Observation, join
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import DirectScorer, Scorer, guess_objects
from tasks.study.settings import Evaluation


def pooled_scores(patches: Tensor, queries: Tensor) -> Tensor:
    """Return the `(n, Q)` scores `cos(sum_m alpha_m p_m, q)`, where `alpha = softmax_m(cos(p_m, q))`.

    The `patches` `p` are `(n, M, d)`, and the `queries` `q` are `(Q, d)` unit vectors. No pooled vector is built: its
    product with `q` follows from the cosines, and its length from the patches' Gram matrix. A cosine ignores scale, so
    the softmax needs no denominator.
    """
    count, size, device = len(patches), patches.shape[1], patches.device
    scores = patches.new_empty(count, len(queries))
    with true_float32():
        for images in row_blocks(count, size * max(len(queries), patches.shape[2]), device):
            block = patches[images]
            directions, lengths, gram = normalize(block, dim=2), block.norm(dim=2)[:, None], block @ block.mT
            for columns in row_blocks(len(queries), len(block) * size, device):
                cosines = directions @ queries[columns].T
                weights = cosines.exp()
                along = (lengths @ cosines.mul_(weights))[:, 0]
                squares = (gram @ weights).mul_(weights).sum(dim=1)
                scores[images, columns] = along / squares.clamp_min_(torch.finfo(squares.dtype).tiny).sqrt_()
    return scores


class PatchScoring:
    """Scores decoded images against a zero-shot cell's prompts, and recovers if the GPU runs out of memory.

    An image's patches are pooled separately for each candidate's prompt. The true label plays no part in the pooling.

    Args:
        patches_of: A function that returns the `(n, M, d)` patches of `n` decoded images.
        device: The device that holds the model.
        seen: `(A, O)` whether a pair has a training image.
        questions: Each evaluation, with the `(A, O)` mask of the pairs that compete in it.
        texts: The prompts' embeddings. They stay on the device from one call to the next.
    """

    def __init__(
        self,
        patches_of: Callable[[Sequence[NDArray[Any]]], Tensor],
        device: torch.device,
        seen: Flags,
        questions: Sequence[tuple[Evaluation, Flags]],
        texts: Texts,
    ) -> None:
        @lru_cache(maxsize=1)
        def queries_on(device: torch.device) -> dict[PromptKind, Tensor]:
            return {kind: normalize(torch.tensor(table.vectors, device=device)) for kind, table in texts.items()}

        self._patches_of, self._queries_on, self.fallback = patches_of, queries_on, MemoryFallback(device)
        self._seen, self._questions, self._texts = seen, questions, texts

    @torch.inference_mode()
    def observe(self, images: Sequence[NDArray[Any]], true_pairs: NDArray[np.int64]) -> list[Observation]:
        """Return one observation of the images for each question. Only one thread at a time may call this.

        The `(n,)` `true_pairs` affect no score. They only select which score is recorded as the true pair's.
        """

        def attempt(device: torch.device) -> list[Observation]:
            step = block_limit(len(images))
            blocks = (slice(start, start + step) for start in range(0, len(images), step))
            parts = [self._observe(self._patches_of(images[rows]).to(device), true_pairs[rows]) for rows in blocks]
            return [join(each) for each in zip(*parts, strict=True)]

        return self.fallback.run(attempt)

    def _observe(self, patches: Tensor, true_pairs: NDArray[np.int64]) -> list[Observation]:
        if not patches.isfinite().all():
            raise NumericalError("an image's patches are not finite; check the model's weights")
        tensor, queries = partial(torch.tensor, device=patches.device), self._queries_on(patches.device)
        concepts = {kind: pooled_scores(patches, each) for kind, each in queries.items() if kind != "pair"}

        def pair_scores(pairs: Tensor, rows: slice) -> Tensor:
            prompts, numbers = queries["pair"], self._texts["pair"].numbers
            if len(pairs) < len(numbers):
                prompts = prompts[torch.searchsorted(tensor(numbers), pairs)]
            return pooled_scores(patches[rows], prompts)

        def observed(evaluation: Evaluation, candidates: Flags) -> Observation:
            if not evaluation.task_entry.predicts_pairs:
                return guess_objects(concepts["obj"], tensor(true_pairs))
            scorer: Scorer = DirectScorer(pair_scores)
            if evaluation.method_entry.prompts == "concepts":
                scorer = AdditiveScorer(concepts["attr"], concepts["obj"])
            return scorer.summarise(tensor(true_pairs), tensor(self._seen), tensor(candidates), k=evaluation.k)

        return [observed(*question) for question in self._questions]
