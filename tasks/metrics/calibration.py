"""The seen-unseen curve: what happens as a growing bias favours the unseen pairs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Curve(NamedTuple):
    """The accuracy on images of seen and of unseen pairs, from 0 to 1, in rising order of bias."""

    seen: Floats
    unseen: Floats

    def best_harmonic_mean(self) -> float:
        """In percent. Where both accuracies are 0, so is their mean."""
        return 100 * float(self._harmonic_means().max())

    def area(self) -> float:
        """Under `seen` over `unseen`, as a percentage of the unit square."""
        return 100 * float(np.trapezoid(self.seen, self.unseen))

    def outline(self, most: int) -> "Curve":
        """Its distinct points, thinned to about `most`. Both ends and the best harmonic mean stay."""
        moves = np.flatnonzero(np.append(True, (np.diff(self.seen) != 0) | (np.diff(self.unseen) != 0)))
        spaced = moves[np.linspace(0, len(moves) - 1, most).round().astype(int)]
        kept = np.union1d(spaced, self._harmonic_means().argmax())
        return Curve(self.seen[kept], self.unseen[kept])

    def _harmonic_means(self) -> Floats:
        total = self.seen + self.unseen
        return 2 * self.seen * self.unseen / np.where(total > 0, total, 1)


def thin(values: Floats) -> Floats:
    """About twenty of the values, evenly spaced by rank from the least."""
    return np.sort(values)[:: max(len(values) // 20, 1)]


def trace_curve(gaps: Floats, is_seen: Flags, right: Flags, biases: Floats) -> Curve:
    """The curve when an image takes its best unseen pair wherever `gap <= bias`.

    Args:
        gaps: `(n,)` each image's best seen value minus its best unseen value.
        is_seen: `(n,)` whether its true pair is seen. There must be images of both kinds.
        right: `(n,)` whether the best candidate of its true pair's kind is the true pair.
        biases: In any order.
    """
    biases = np.sort(biases)
    seen_gaps, unseen_gaps = np.sort(gaps[is_seen & right]), np.sort(gaps[~is_seen & right])
    kept = len(seen_gaps) - np.searchsorted(seen_gaps, biases, side="right")
    won = np.searchsorted(unseen_gaps, biases, side="right")
    return Curve(kept / is_seen.sum(), won / (~is_seen).sum())
