"""The `Scorer` interface, with a default summary that scores every candidate pair one block of images at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.errors import NumericalError
from tasks.scoring.ranking import Ranked, best_columns, pair_numbers
from tasks.scoring.summary import NO_PAIR, SOFTMAX_TEMPERATURE, Guesses, Summary

BlockScores = Callable[[slice], Tensor]

_LARGEST_FLOAT32_TERM = 256.0
_LEAST_EXPONENT = -100.0  # in base 2; anything lower adds nothing to a sum, and is slow to exponentiate


def score_dtype(largest_term: Tensor) -> torch.dtype:
    """Return float32, or float64 if the terms of a score are so large that float32 would lose their difference.

    Only widely spread hyperbolic points need float64.

    Raises:
        NumericalError: If the terms are not finite.
    """
    if not largest_term.isfinite():
        raise NumericalError("the scores are not finite; check the embeddings' scale and the curvature")
    return torch.float32 if largest_term <= _LARGEST_FLOAT32_TERM else torch.float64


class Scorer(ABC):
    """The score of every pair for each image of a split."""

    @abstractmethod
    def blocks(self, mask: Tensor) -> BlockScores:
        """Return a function that gives the scores of a slice of the images for the pairs in the `(A, O)` mask.

        The function's result is `(images, groups, width)`. Any grouping is allowed, provided that flattening the last
        two axes puts the pairs in ascending order. The caller asks for each image once, in order, and may overwrite the
        result.
        """

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        """Reduce each image's scores to a `Summary`.

        Args:
            true_pairs: `(n,)` each image's true pair.
            seen: `(A, O)` whether a pair has a training image.
            candidates: `(A, O)` whether a pair competes.
            k: How many seen and how many unseen candidates to keep.
            softmax: Whether the log-sum-exp is needed. If not, it may be NaN.
        """
        count, device = len(true_pairs), true_pairs.device
        pairs = pair_numbers(candidates)
        seen_columns = seen.flatten()[pairs].nonzero()[:, 0]
        true_columns = torch.searchsorted(pairs, true_pairs).clamp_max(len(pairs) - 1)
        best_seen, best_unseen = Ranked.empty(count, k, device), Ranked.empty(count, k, device)
        true_scores, log_sum_exp = torch.full((2, count), torch.nan, dtype=torch.float64, device=device)

        scores_of = self.blocks(candidates)
        for rows in row_blocks(count, len(pairs), device):
            block = scores_of(rows)
            flat = block.view(len(block), -1)
            true_scores[rows] = flat.gather(1, true_columns[rows, None])[:, 0]
            seen_block = flat.index_select(1, seen_columns)
            if len(seen_columns):
                scores, columns = best_columns(seen_block[:, None], k)
                best_seen.put(rows, scores, pairs[seen_columns[columns]])
            flat.index_fill_(1, seen_columns, -torch.inf)
            scores, columns = best_columns(block, k)
            best_unseen.put(rows, scores, pairs[columns])
            if not softmax:
                continue
            peak = torch.maximum(best_seen.scores[rows, 0], best_unseen.scores[rows, 0]).nan_to_num(neginf=0)
            total = _sum_exp_(flat, peak) + _sum_exp_(seen_block, peak)
            log_sum_exp[rows] = peak / SOFTMAX_TEMPERATURE + total.log()

        true_scores[pairs[true_columns] != true_pairs] = -torch.inf
        return gather_summary(best_seen, best_unseen, true_scores, log_sum_exp)


def gather_summary(seen: Ranked, unseen: Ranked, true_scores: Tensor, log_sum_exp: Tensor) -> Summary:
    """Copy the parts of a summary from the device, and return them as a `Summary` of NumPy arrays."""
    parts = (seen.places, seen.scores, unseen.places, unseen.scores, true_scores, log_sum_exp)
    return Summary(*(part.cpu().numpy() for part in parts))


def guess_objects(scores: Tensor, true_pairs: Tensor) -> Guesses:
    """Return each image's best object and its lead over the true object, given `(n, O)` object scores."""
    best, objects = scores.max(dim=1)
    objects = objects.masked_fill(best == -torch.inf, NO_PAIR)
    true = scores.gather(1, true_pairs[:, None] % scores.shape[1])[:, 0]
    return Guesses(objects.cpu().numpy(), (best - true).double().cpu().numpy())


def _sum_exp_(scores: Tensor, peak: Tensor) -> Tensor:
    """Return each row's sum of `exp((score - peak) / SOFTMAX_TEMPERATURE)`. This overwrites `scores`."""
    scores.sub_(peak[:, None].to(scores.dtype)).mul_(math.log2(math.e) / SOFTMAX_TEMPERATURE)
    return scores.clamp_min_(_LEAST_EXPONENT).exp2_().sum(dim=1).double()
