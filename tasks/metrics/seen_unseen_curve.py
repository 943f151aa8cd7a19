"""The seen-unseen curve: what happens as a growing bias favours the unseen pairs. Leading axes are bootstrap draws."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.metrics.bootstrap import Counts, Flags, Floats, once, ratio

_THINNED = 20


class Curve(NamedTuple):
    """The accuracy on images of seen and of unseen pairs, from 0 to 1, in rising order of bias along the last axis."""

    seen: Floats
    unseen: Floats

    def harmonic_means(self) -> Floats:
        """In percent. Where both accuracies are 0, so is their mean."""
        return 200 * self.seen * self.unseen / np.maximum(self.seen + self.unseen, np.finfo(float).tiny)

    def area(self) -> Floats:
        """Under `seen` over `unseen`, as a percentage of the unit square."""
        return 100 * np.asarray(np.trapezoid(self.seen, self.unseen))

    def outline(self, most: int) -> "Curve":
        """The first draw's distinct points, thinned to about `most`. Both ends and the best harmonic mean stay."""
        seen, unseen = self.seen[0], self.unseen[0]
        moves = np.flatnonzero(np.append(True, (np.diff(seen) != 0) | (np.diff(unseen) != 0)))
        spaced = moves[np.linspace(0, len(moves) - 1, most).round().astype(int)]
        kept = np.union1d(spaced, self.harmonic_means()[0].argmax())
        return Curve(seen[kept], unseen[kept])


class Ordered:
    """The `values` of the `chosen` images, in rising order."""

    def __init__(self, values: Floats, chosen: Flags) -> None:
        rows = np.flatnonzero(chosen)
        self._rows = rows[np.argsort(values[rows], kind="stable")]
        self.values = values[self._rows]

    def running(self, counts: Counts) -> NDArray[np.int32]:
        """`(draws, values + 1)` how many images count among the first so many."""
        totals = np.zeros((len(counts), len(self._rows) + 1), np.int32)
        np.cumsum(counts.take(self._rows, axis=1), axis=1, dtype=np.int32, out=totals[:, 1:])
        return totals

    def thin(self, counts: Counts, extra: float) -> Floats:
        """Each draw's `extra`, and about twenty of its values, evenly spaced by rank from the least. Some repeat."""
        totals, values = self.running(counts), np.append(self.values, extra)
        ranks = np.maximum(totals[:, -1:] // _THINNED, 1) * np.arange(2 * _THINNED, dtype=np.int32)
        places = [row[1:].searchsorted(wanted, side="right") for row, wanted in zip(totals, ranks, strict=True)]
        return np.sort(values[np.stack(places)], axis=1)


class BiasSweep:
    """Images of which a seen one is won where `gap > bias`, and an unseen one where `gap <= bias`, if it is `right`."""

    def __init__(self, gaps: Floats, is_seen: Flags, right: Flags) -> None:
        self._seen, self._unseen = Ordered(gaps, is_seen & right), Ordered(gaps, ~is_seen & right)
        self._gaps, self._is_seen = gaps, is_seen

    def corners(self) -> Floats:
        """The biases that give the whole curve: between them it is straight."""
        turns = np.unique(self._unseen.values)
        biases = np.concatenate([[-np.inf], np.nextafter(turns, -np.inf), turns, [np.finfo(float).max]])
        return np.sort(biases)

    def trace(self, counts: Counts, sizes: tuple[Floats, Floats], biases: Floats) -> Curve:
        """The curve at sorted `biases`, which all draws share or each has. `sizes` count the seen and unseen images."""

        def passed(side: Ordered) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
            totals, places = side.running(counts), side.values.searchsorted(biases, side="right")
            below = totals.take(places, axis=1) if places.ndim == 1 else np.take_along_axis(totals, places, axis=1)
            return below, totals[:, -1:]

        (lost, right), (won, _) = passed(self._seen), passed(self._unseen)
        return Curve(ratio(right - lost, sizes[0][:, None]), ratio(won, sizes[1][:, None]))

    def best_bias(self) -> float:
        """One with the best harmonic mean: halfway between the gap that gives it and the next image's."""
        sizes, biases = (self._is_seen.sum(keepdims=True), (~self._is_seen).sum(keepdims=True)), self.corners()
        means = self.trace(once(len(self._gaps)), sizes, biases).harmonic_means()[0]
        if not means.max() > 0 or not np.isfinite(best := biases[means.argmax()]):
            return 0.0
        above = self._gaps[(self._gaps > best) & np.isfinite(self._gaps)]
        return float((best + above.min()) / 2 if len(above) else best)
