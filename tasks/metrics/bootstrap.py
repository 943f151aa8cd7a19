"""Bootstrap confidence intervals over a split's images.

A draw is one resampling with replacement, stored as the number of times that each image was picked. The draws depend
only on the number of images, so all methods, cells and runs with the same images share them. Subtracting two metrics
draw by draw therefore gives a paired bootstrap.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.uint8]  # (draws, images)
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# A function from counts to each metric's (draws,) values. A value is NaN in a draw where the metric is undefined.
Statistic = Callable[[Counts], dict[str, Floats]]

DRAWS = 1000

_SEED = 0
_BLOCK = 1 << 19  # how many counts to process at once, so that they stay in the processor's cache
_PERCENTILES = (2.5, 97.5)


def once(images: int) -> Counts:
    """Return the `(1, images)` draw that picks every image once, and so stands for the original data."""
    return np.ones((1, images), np.uint8)


def resample(statistic: Statistic, images: int) -> dict[str, Floats]:
    """Return each metric's `(DRAWS,)` values over the bootstrap draws of `images` images."""
    step = max(_BLOCK // images, 1)
    blocks = [statistic(_counts(images, start, min(step, DRAWS - start))) for start in range(0, DRAWS, step)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def interval(value: float, draws: Floats) -> list[float] | None:
    """Return the central 95% interval of the draws that are not NaN, widened to include `value`.

    Return None if every draw is NaN.
    """
    if not len(defined := draws[~np.isnan(draws)]):
        return None
    low, high = np.percentile(defined, _PERCENTILES)
    return [min(float(low), value), max(float(high), value)]


def ratio(part: NDArray[np.number], whole: NDArray[np.number]) -> Floats:
    """Return `part / whole`, with NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan).astype(np.float64)


@lru_cache(maxsize=128)
def _counts(images: int, first: int, draws: int) -> Counts:
    """Return the `(draws, images)` counts of the block of draws that starts at draw number `first`.

    An image's counts lie together in memory, which makes it quick to select and sort images.
    """
    # Unlike NumPy's newer generators, RandomState gives the same numbers in every release. Stored draws rely on that.
    picks = np.random.RandomState([_SEED, images, first]).randint(images, size=(draws, images))
    return np.array([np.bincount(row, minlength=images) for row in picks], np.uint8, order="F")
