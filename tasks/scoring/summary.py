"""The per-image records that scoring produces, which are all that the metrics need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SOFTMAX_TEMPERATURE = 0.07
NO_PAIR = -1


@dataclass(frozen=True)
class Summary:
    """The best candidate pairs of `n` images, and the other scores that metrics need.

    If there are fewer than `k` candidates, the remaining pairs are `NO_PAIR` and their scores are minus infinity.

    Attributes:
        seen_pairs: `(n, k)` the best seen candidates, best first.
        seen_scores: `(n, k)` their scores.
        unseen_pairs: `(n, k)` the best unseen candidates.
        unseen_scores: `(n, k)` their scores.
        true_scores: `(n,)` the true pair's score. If that pair is among the best, the two scores are bit-identical.
        softmax_sum: `(n,)` the sum of `exp((score - best score) / SOFTMAX_TEMPERATURE)` over all candidates. It may be
            NaN if it was not asked for.
    """

    seen_pairs: NDArray[np.int64]
    seen_scores: NDArray[np.float64]
    unseen_pairs: NDArray[np.int64]
    unseen_scores: NDArray[np.float64]
    true_scores: NDArray[np.float64]
    softmax_sum: NDArray[np.float64]

    @property
    def best_scores(self) -> NDArray[np.float64]:
        """The `(n,)` score of each image's best candidate."""
        return np.maximum(self.seen_scores[:, 0], self.unseen_scores[:, 0])

    def softmax(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the softmax values of `(n,)` scores, one for each image.

        Where the softmax saturates, the best candidate gets exactly 1. Subtracting a log-sum-exp would leave rounding
        errors instead, and they would decide the order of all such images.
        """
        below_best = scores - np.maximum(self.best_scores, np.finfo(float).min)
        return np.exp(below_best / SOFTMAX_TEMPERATURE) / np.maximum(self.softmax_sum, 1)

    def joined(self, other: "Summary") -> "Summary":
        """Return the summary over the candidates of both. Each must have some, and none may be in both."""
        k, best = self.seen_pairs.shape[1], np.maximum(self.best_scores, other.best_scores).clip(np.finfo(float).min)
        seen = best_of([self.seen_pairs, other.seen_pairs], [self.seen_scores, other.seen_scores], k)
        unseen = best_of([self.unseen_pairs, other.unseen_pairs], [self.unseen_scores, other.unseen_scores], k)
        first, second = (s.softmax_sum * np.exp((s.best_scores - best) / SOFTMAX_TEMPERATURE) for s in (self, other))
        return Summary(*seen, *unseen, np.maximum(self.true_scores, other.true_scores), first + second)


def best_of(
    pairs: Sequence[NDArray[np.int64]], scores: Sequence[NDArray[np.float64]], k: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the `(n, k)` best pairs of several `(n, m)` rankings, and their scores. The lower pair wins a tie."""
    all_pairs, all_scores = np.hstack(pairs), np.hstack(scores)
    order = np.lexsort((all_pairs, -all_scores))[:, :k]
    return np.take_along_axis(all_pairs, order, axis=1), np.take_along_axis(all_scores, order, axis=1)


@dataclass(frozen=True)
class Guesses:
    """The predicted objects of `n` images.

    Attributes:
        objects: `(n,)` the number of each image's best-scoring object, or `NO_PAIR` if a method rules all out.
        leads: `(n,)` how far that object's score is above the true object's.
    """

    objects: NDArray[np.int64]
    leads: NDArray[np.float64]
