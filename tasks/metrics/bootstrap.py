"""The bootstrap over a split's images.

A draw says how often each image counts. The draws depend on the number of images alone, so all methods, cells and runs
with the same images share them, and the difference of two metrics' draws is a paired bootstrap.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.uint8]  # (draws, images)
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# From counts to each metric's (draws,) values, which are NaN where it is undefined.
Statistic = Callable[[Counts], dict[str, Floats]]

DRAWS = 1000

_SEED = 0
_BLOCK = 1 << 19  # counts that are worked on at once, so that they stay in the processor's cache
_PERCENTILES = (2.5, 97.5)


def once(images: int) -> Counts:
    """The draw that is the data itself."""
    return np.ones((1, images), np.uint8)


def resample(statistic: Statistic, images: int) -> dict[str, Floats]:
    """Each metric's value in every draw."""
    step = max(_BLOCK // images, 1)
    blocks = [statistic(_counts(images, start, min(step, DRAWS - start))) for start in range(0, DRAWS, step)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def interval(value: float, draws: Floats) -> list[float] | None:
    """The middle 95% of the draws that are defined, widened to hold `value`."""
    if not len(defined := draws[~np.isnan(draws)]):
        return None
    low, high = np.percentile(defined, _PERCENTILES)
    return [min(float(low), value), max(float(high), value)]


def ratio(part: NDArray[np.number], whole: NDArray[np.number]) -> Floats:
    """NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan).astype(np.float64)


@lru_cache(maxsize=128)
def _counts(images: int, first: int, draws: int) -> Counts:
    # Unlike NumPy's newer generators, this one gives the same numbers in every release, which stored draws rely on.
    random = np.random.RandomState([_SEED, images, first])
    return np.stack(
        [np.bincount(row, minlength=images) for row in random.randint(images, size=(draws, images))]
    ).astype(np.uint8)
