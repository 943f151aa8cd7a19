"""All that metrics need to know of an image."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SOFTMAX_TEMPERATURE = 0.07
NO_PAIR = -1


@dataclass(frozen=True)
class Summary:
    """The scores of `n` images. Where candidates run out, the pair is `NO_PAIR` and its score minus infinity.

    Attributes:
        seen_pairs: `(n, k)` the best seen candidates, best first.
        seen_scores: `(n, k)` their scores.
        unseen_pairs: `(n, k)` the best unseen candidates.
        unseen_scores: `(n, k)` their scores.
        true_scores: `(n,)` the true pair's score. Where that pair is among the best, it has the same bits.
        log_sum_exp: `(n,)` of `score / SOFTMAX_TEMPERATURE` over all candidates, or NaN if it was not asked for.
    """

    seen_pairs: NDArray[np.int64]
    seen_scores: NDArray[np.float64]
    unseen_pairs: NDArray[np.int64]
    unseen_scores: NDArray[np.float64]
    true_scores: NDArray[np.float64]
    log_sum_exp: NDArray[np.float64]


@dataclass(frozen=True)
class Guesses:
    """The `(n,)` best `objects` of some images, and the `leads` of their scores over the true objects'."""

    objects: NDArray[np.int64]
    leads: NDArray[np.float64]
