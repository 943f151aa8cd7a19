"""The seen-unseen curve: the trade between the two accuracies as a growing bias is added to unseen pairs' scores.

The leading axis of an array indexes bootstrap draws.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.metrics.bootstrap import Counts, Flags, Floats, once, ratio

Totals = NDArray[np.unsignedinteger]  # cumulative counts

_THINNED = 20  # about how many biases `Ordered.thin` keeps


class Curve(NamedTuple):
    """The `(draws, biases)` accuracies, from 0 to 1, on images of seen and of unseen pairs, by ascending bias."""

    seen: Floats
    unseen: Floats

    def harmonic_means(self) -> Floats:
        """Return the harmonic mean of the two accuracies at each bias, in percent. It is 0 where both are 0."""
        sums, means = self.seen + self.unseen, 200 * self.seen
        means *= self.unseen
        return np.divide(means, np.maximum(sums, np.finfo(float).tiny, out=sums), out=means)

    def area(self) -> Floats:
        """Return the area under `seen` as a function of `unseen`, as a percentage of the unit square."""
        return 100 * np.asarray(np.trapezoid(self.seen, self.unseen))

    def outline(self, most: int) -> "Curve":
        """Return about `most` distinct points of the first draw, including both ends and the best harmonic mean."""
        seen, unseen = self.seen[0], self.unseen[0]
        moves = np.flatnonzero(np.append(True, (np.diff(seen) != 0) | (np.diff(unseen) != 0)))
        spaced = moves[np.linspace(0, len(moves) - 1, most).round().astype(int)]
        kept = np.union1d(spaced, self.harmonic_means()[0].argmax())
        return Curve(seen[kept], unseen[kept])


class Ordered:
    """The `values` of the images in the mask `chosen`, sorted in ascending order."""

    def __init__(self, values: Floats, chosen: Flags) -> None:
        rows = np.flatnonzero(chosen)
        self._rows = rows[np.argsort(values[rows], kind="stable")]
        self.values = values[self._rows]

    def running(self, counts: Counts) -> Totals:
        """Return `(draws, values + 1)` cumulative counts. Column `i` totals a draw's counts of the first `i` images."""
        # NumPy accumulates one number at a time, so several draws are packed into each 64-bit number. No total can
        # overflow into its neighbour, because a draw of 8-bit counts picks only as many images as there are.
        draws, images = counts.shape
        dtype = np.dtype(np.uint16 if images < 1 << 16 and counts.dtype == np.uint8 else np.uint32)
        totals: Totals = np.zeros((len(self._rows) + 1, draws + -draws % 4), dtype)
        totals[1:, :draws] = counts.T.take(self._rows, axis=0)
        np.cumsum(packed := totals.view(np.uint64), axis=0, out=packed)
        return totals[:, :draws].T

    def thin(self, counts: Counts, extra: float) -> Floats:
        """Return, for each draw, about twenty of its values together with `extra`, in ascending order.

        The values are evenly spaced by rank, starting from the smallest. Some entries of a row may repeat.
        """
        totals, ranks = self.running(counts), np.arange(2 * _THINNED)
        places = [row.searchsorted(max(row[-1] // _THINNED, 1) * ranks, side="right") - 1 for row in totals]
        return np.sort(np.append(self.values, extra)[places], axis=1)


class BiasSweep:
    """The accuracy of a set of images as a function of the bias.

    An image of a seen pair is correct where `gap > bias`, and an image of an unseen pair where `gap <= bias`. In both
    cases it must also be `right`, which means that its true pair ranks high enough among the pairs of its own kind.
    """

    def __init__(self, gaps: Floats, is_seen: Flags, right: Flags) -> None:
        self._seen, self._unseen = Ordered(gaps, is_seen & right), Ordered(gaps, ~is_seen & right)
        self._gaps, self._is_seen = gaps, is_seen

    def corners(self) -> Floats:
        """Return the sorted biases that trace the whole curve exactly. The curve is straight between them."""
        turns = np.unique(self._unseen.values)
        biases = np.concatenate([[-np.inf], np.nextafter(turns, -np.inf), turns, [np.finfo(float).max]])
        return np.sort(biases)

    def trace(self, counts: Counts, sizes: tuple[Floats, Floats], *biases: Floats) -> list[Curve]:
        """Return a curve for each array of biases.

        Args:
            counts: `(draws, n)` the bootstrap counts.
            sizes: The `(draws,)` numbers of images of seen pairs and of unseen pairs.
            *biases: Sorted biases: `(biases,)` if all draws share them, or else `(draws, biases)`.
        """

        def passed(side: Ordered, totals: Totals, at: Floats) -> Totals:
            """Return how many of a side's images have a gap at or below each bias."""
            places = side.values.searchsorted(at, side="right")
            return totals[:, places] if places.ndim == 1 else np.take_along_axis(totals, places, axis=1)

        seen, unseen = self._seen.running(counts), self._unseen.running(counts)
        return [
            Curve(
                ratio(seen[:, -1:] - passed(self._seen, seen, at), sizes[0][:, None]),
                ratio(passed(self._unseen, unseen, at), sizes[1][:, None]),
            )
            for at in biases
        ]

    def best_bias(self) -> float:
        """Return a bias with the best harmonic mean, halfway between the gap that reaches it and the next gap."""
        sizes, biases = (self._is_seen.sum(keepdims=True), (~self._is_seen).sum(keepdims=True)), self.corners()
        means = self.trace(once(len(self._gaps)), sizes, biases)[0].harmonic_means()[0]
        if not means.max() > 0 or not np.isfinite(best := biases[means.argmax()]):
            return 0.0
        above = self._gaps[(self._gaps > best) & np.isfinite(self._gaps)]
        return float((best + above.min()) / 2 if len(above) else best)
