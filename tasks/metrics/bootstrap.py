"""Confidence intervals: by a bootstrap over a split's images, and for a mean over repeated splits or seeds.

A draw is one resampling with replacement, stored as the number of times that each image was picked. Images of one
group, such as a patient's, are picked together. The draws depend only on the images' number and groups, so all methods,
cells and runs with the same images share them. Subtracting two metrics draw by draw therefore gives a paired bootstrap.
"""

from collections.abc import Callable, Collection
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

# (draws, images). They are of 8 bits if a draw picks as many images as there are, and of 16 if it may pick more.
Counts = NDArray[np.uint8] | NDArray[np.uint16]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# A function from counts to each metric's (draws,) values. A value is NaN in a draw where the metric is undefined.
Statistic = Callable[[Counts], dict[str, Floats]]

DRAWS = 1000
LEAST_DRAWN_PAIRS = 5  # with fewer drawn unseen pairs, one split cannot tell methods apart

_SEED = 0
_BLOCK = 1 << 19  # how many counts to process at once, so that they stay in the processor's cache
_PERCENTILES = (2.5, 97.5)


def once(images: int) -> NDArray[np.uint8]:
    """Return the `(1, images)` draw that picks every image once, and so stands for the original data."""
    return np.ones((1, images), np.uint8)


def resample(statistic: Statistic, images: int) -> dict[str, Floats]:
    """Return each metric's `(DRAWS,)` values over the bootstrap draws of `images` images."""
    return _in_blocks(statistic, images, partial(_counts, images))


def resample_groups(statistic: Statistic, groups: NDArray[np.int64], is_seen: Flags) -> dict[str, Floats]:
    """Like `resample`, for draws of whole groups, whose images are too alike to count as independent.

    The draws are widened if the images of seen pairs, or those of unseen ones, are of few groups. Groups of unequal
    sizes count as fewer. All draws are NaN if the images of either kind are of one group.

    Args:
        statistic: The metrics.
        groups: `(n,)` a number that the images of one group share.
        is_seen: `(n,)` whether each image's pair has a training image.
    """
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    members, count = firsts.argsort().argsort()[members], len(firsts)  # numbered in the order of their first images
    if count == len(groups):
        return resample(statistic, count)
    draws = _in_blocks(statistic, len(groups), lambda *block: _counts(count, *block)[:, members].astype(np.uint16))
    sizes = (np.bincount(members[kind]) for kind in (is_seen, ~is_seen) if kind.any())
    fewest, original = min(each.sum() ** 2 / (each @ each) for each in sizes), statistic(once(len(groups)))
    factor = _widening(max(fewest, 2)) if fewest > 1 else np.nan
    return {name: original[name] + factor * (values - original[name]) for name, values in draws.items()}


def _widening(count: float) -> float:
    """Return by how much draws of so few things understate their spread: as Student's t is wider than the normal."""
    from scipy.special import ndtri, stdtrit

    return stdtrit(count - 1, 0.975) / ndtri(0.975) * np.sqrt(count / (count - 1))


def _resample_pairs(statistic: Statistic, pairs: NDArray[np.intp]) -> dict[str, Floats]:
    """Like `resample`, for draws of whole pairs. `pairs` numbers each image's from 1, or has 0 to always pick it."""
    times = np.pad(_counts(int(pairs.max()), DRAWS, DRAWS), ((0, 0), (1, 0)), constant_values=1).astype(np.uint16)
    return _in_blocks(statistic, len(pairs), lambda first, draws: times[first : first + draws, pairs])


def _in_blocks(statistic: Statistic, images: int, counts_of: Callable[[int, int], Counts]) -> dict[str, Floats]:
    step = max(_BLOCK // images, 1)
    blocks = [statistic(counts_of(start, min(step, DRAWS - start))) for start in range(0, DRAWS, step)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def allow_for_drawn_pairs(
    draws: dict[str, Floats], statistic: Statistic, pairs: NDArray[np.int64], seen: Flags
) -> dict[str, Floats]:
    """Add to the draws of images how much each metric depends on which pairs were held out of training.

    That is how far it moves when the seen pairs, or the unseen ones, are resampled. Each move is widened if the pairs
    are few. It is narrowed by the share of all pairs that are of its kind, as another split would have many of those.

    Args:
        draws: What `resample` gives for the images alone.
        statistic: The metrics.
        pairs: `(n,)` each image's true pair.
        seen: `(A, O)` whether a pair has a training image.

    Returns:
        The draws, which may lie outside a metric's range. All are NaN if there is only one unseen pair.
    """
    total, widened = len(np.union1d(pairs, np.flatnonzero(seen))), dict(draws)
    original = statistic(once(len(pairs)))
    for is_of_kind in (seen.ravel()[pairs], ~seen.ravel()[pairs]):
        kinds, members = np.unique(np.append(np.where(is_of_kind, pairs, -1), -1), return_inverse=True)
        if (count := len(kinds) - 1) == 1:
            return {name: np.full(DRAWS, np.nan) for name in draws}
        if count:
            factor = _widening(count) * np.sqrt(1 - count / total)
            moved = _resample_pairs(statistic, members[:-1])
            widened = {name: values + factor * (moved[name] - original[name]) for name, values in widened.items()}
    return widened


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
def _counts(images: int, first: int, draws: int) -> NDArray[np.uint8]:
    """Return the `(draws, images)` counts of the block of draws that starts at draw number `first`.

    An image's counts lie together in memory, which makes it quick to select and sort images.
    """
    # Unlike NumPy's newer generators, RandomState gives the same numbers in every release. Stored draws rely on that.
    picks = np.random.RandomState([_SEED, images, first]).randint(images, size=(draws, images))
    return np.array([np.bincount(row, minlength=images) for row in picks], np.uint8, order="F")


def margin_of_mean(values: Collection[float], test_ratio: float = 0.0) -> float:
    """Return half the width of the 95% t interval of the mean of `values`, or 0 if there is only one value.

    Splits share most of their images, so their values are correlated, and a plain t interval would be too narrow. For
    them, give `test_ratio`, the ratio of test to training images. The variance of the mean of `J` values is then taken
    to be `1 / J + test_ratio` times the values' variance, as Nadeau and Bengio (2003) propose.
    """
    count = len(values)
    if count < 2:
        return 0.0
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975) * np.sqrt((1 / count + test_ratio) * np.var(list(values), ddof=1)))
