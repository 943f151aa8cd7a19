"""Choosing the precision and the decoder in which a GPU embeds a dataset."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from tasks.encoders.interface import Embedded, Mode

# A quicker mode is used only if each sample's vector is this close to its vector in the exact mode.
LEAST_COSINE = 0.999
_MOST_LENGTH_CHANGE = 0.02
# A more exact mode wins unless it is slower by more than this factor. Otherwise timing noise would decide ties.
_TIE = 1.05


def quickest_mode(seconds: Mapping[Mode, float], agrees: Callable[[Mode], bool]) -> Mode:
    """Return the quickest mode whose vectors agree with those of the exact mode.

    Args:
        seconds: The time that each mode takes for an image, ordered from the exact mode to the least exact one.
        agrees: Tells whether a mode gives the exact mode's vectors. It is slow, so it is called as little as possible.
    """
    exact = next(iter(seconds))
    passes = cache(lambda mode: mode == exact or agrees(mode))
    quickest = next(filter(passes, sorted(seconds, key=seconds.__getitem__)))
    return next(mode for mode in seconds if seconds[mode] <= _TIE * seconds[quickest] and passes(mode))


def same_vectors(found: Embedded, exact: Embedded) -> bool:
    """Return whether two embeddings of the same files are close enough in direction and length to be exchanged."""
    if found.rejected.keys() != exact.rejected.keys():
        return False
    return all(map(_are_close, found.parts.values(), exact.parts.values()))


def _are_close(found: np.ndarray, exact: np.ndarray) -> bool:
    lengths, exact_lengths = (np.linalg.norm(side.astype(float), axis=1) for side in (found, exact))
    cosines = np.vecdot(found.astype(float), exact) / (lengths * exact_lengths)
    return bool(cosines.min() >= LEAST_COSINE and abs(lengths / exact_lengths - 1).max() <= _MOST_LENGTH_CHANGE)
