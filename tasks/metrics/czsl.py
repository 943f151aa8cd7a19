"""The metrics of compositional zero-shot learning (the task `czsl`), computed from each image's `Summary`.

The leading axis of an array indexes bootstrap draws.

A calibration is a choice of biases at which to trace the seen-unseen curve. There are three: the paper's (`hm`, `auc`),
that of the rest of the literature (`hm_field`, `auc_field`), and the exact one (`hm_exact`, `auc_exact`).
`docs/method.md` defines them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import PairGrid
from tasks.metrics import Columns, Result
from tasks.metrics.bootstrap import Counts, Flags, Floats, once, ratio
from tasks.metrics.observations import Scored
from tasks.scoring.summary import NO_PAIR, Summary, best_of
from tasks.study.methods import GIVEN

Totals = NDArray[np.unsignedinteger]  # cumulative counts

_THINNED = 20  # about how many biases `Ordered.thin` keeps
_FIELD_MARGIN = 1e-4
# The share of tied gaps from which thinned biases give way to exact ones. Given scores are to get the public
# evaluator's very numbers, so for them it is one whole step of the thinning.
_MOST_HIDDEN_SHARE, _MOST_HIDDEN_SHARE_IF_GIVEN = 0.01, 0.05
_CURVE_POINTS = 100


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


def measure_pairs(scored: Scored[Summary]) -> Result:
    """Measure the task `czsl`. Each `k` in the evaluation's `top_k` adds metrics whose names end in `@k`."""
    summary, seen = scored.observation, scored.labels.mask("train")
    any_scale = not (scored.cosines or scored.evaluation.method_entry.in_paper)
    hidden = _MOST_HIDDEN_SHARE_IF_GIVEN if scored.evaluation.method == GIVEN else _MOST_HIDDEN_SHARE
    biases = {k: choose_bias(scored.validation, k=k) for k in (1, *scored.evaluation.top_k)}
    by_k = {
        k: CzslMetrics(summary, scored.true_pairs, seen, k=k, bias=biases[k], any_scale=any_scale, most_hidden=hidden)
        for k in biases
    }

    def statistic(counts: Counts) -> dict[str, Floats]:
        return {
            f"{name}@{k}" if k > 1 else name: values
            for k, metrics in by_k.items()
            for name, values in metrics(counts).items()
        }

    outcomes: dict[str, NDArray[Any]] = {
        "predicted": best_pairs(summary)[0][:, 0].astype(np.int32),
        "calibrated": best_pairs(summary, bias=biases[1] or 0.0)[0][:, 0].astype(np.int32),
        "bias": np.array(biases[1], np.float64),
        "lead": _margin(summary.best_scores, summary.true_scores).astype(np.float32),
        "right": by_k[1].right,
        "gap": by_k[1].gaps.astype(np.float32),
    }
    return scored.result(statistic, outcomes, {"curves": by_k[1].curves()})


def _margin(first: Floats, second: Floats) -> Floats:
    """Return `first - second`. It is infinite wherever `second` is minus infinity, which means no candidate."""
    return np.subtract(first, second, out=np.full_like(first, np.inf), where=second > -np.inf)


def choose_bias(validation: Sequence[Scored[Summary]], *, k: int = 1) -> float | None:
    """Return the bias that gives the validation images of all the parts together their best harmonic mean.

    Return None unless there are images of both seen and unseen pairs.
    """
    parts = [CzslMetrics(part.observation, part.true_pairs, part.labels.mask("train"), k=k) for part in validation]
    if not parts:
        return None
    gaps, is_seen, right = map(np.concatenate, zip(*((p.gaps, p.is_seen, p.right) for p in parts), strict=True))
    return BiasSweep(gaps, is_seen, right).best_bias() if is_seen.any() and not is_seen.all() else None


def _hides_images(gaps: Floats, share: float) -> bool:
    """Return whether so many sorted `gaps` are tied, or within the field's margin, that thinned biases miss them."""
    finite = gaps[np.isfinite(gaps)]
    within = np.arange(len(finite)) - finite.searchsorted(finite - _FIELD_MARGIN)
    return bool(within.max(initial=0) > max(share * len(gaps), 1))


class CzslMetrics:
    """The metrics of one method in one world. An image counts as correct if its true pair is among the `k` best.

    The two kinds of pair are seen and unseen.

    Args:
        summary: The images' scores, for at least `k` candidates of each kind.
        true_pairs: `(n,)` each image's true pair.
        seen: `(A, O)` whether a pair has a training image.
        k: How many guesses an image has.
        bias: The bias that was chosen on validation data, if any.
        any_scale: Whether the scores need not be cosines, which the paper's and the field's calibrations assume. The
            paper's then takes no softmax. Where scores are too closely tied for thinned biases, both are exact.
        most_hidden: The share of the images that may be so tied before that happens.

    Attributes:
        is_seen: `(n,)` whether the true pair is seen.
        right: `(n,)` whether the true pair is among the `k` best of its own kind.
        gaps: `(n,)` for an image that is `right`, the bias at which its true pair enters (if unseen) or leaves (if
            seen) the `k` best of all pairs.
    """

    def __init__(
        self,
        summary: Summary,
        true_pairs: NDArray[np.int64],
        seen: Flags,
        *,
        k: int = 1,
        bias: float | None = None,
        any_scale: bool = False,
        most_hidden: float = _MOST_HIDDEN_SHARE,
    ) -> None:
        is_seen, grid = seen.ravel()[true_pairs], PairGrid(*seen.shape)
        of_own_kind = np.where(is_seen[:, None], summary.seen_pairs[:, :k], summary.unseen_pairs[:, :k])
        found = of_own_kind == true_pairs[:, None]
        self.is_seen = is_seen
        self.right = right = np.asarray(found.any(axis=1))
        # With r pairs of its own kind ahead of it, the true pair has to beat the (k - r)-th of the other kind.
        images, true_rank = np.arange(len(found)), found.argmax(axis=1)
        seen_score = summary.seen_scores[images, np.where(is_seen, true_rank, k - 1 - true_rank)]
        unseen_score = summary.unseen_scores[images, np.where(is_seen, k - 1 - true_rank, true_rank)]
        self.gaps = _margin(seen_score, unseen_score)

        last_seen, softmax = summary.seen_scores[:, k - 1], summary.softmax
        self._exact = BiasSweep(self.gaps, is_seen, right)
        self._field_biases = Ordered(_margin(last_seen, unseen_score) - _FIELD_MARGIN, ~is_seen & right)
        self._is_thinned = not (any_scale and _hides_images(self._field_biases.values, most_hidden))
        self._paper: tuple[BiasSweep, Ordered] | None = None
        if any_scale:
            self._paper = self._exact, Ordered(_margin(last_seen, summary.true_scores), ~is_seen)
        elif not np.isnan(summary.softmax_sum).any():
            sweep = BiasSweep(softmax(seen_score) - softmax(unseen_score), is_seen, right)
            self._paper = sweep, Ordered(softmax(last_seen) - softmax(summary.true_scores), ~is_seen)
        self._corners, self._bias = self._exact.corners(), bias

        best, true = best_pairs(summary, k=k)[0], true_pairs[:, None]
        hits = [
            best == true,
            grid.attr_of(best) == grid.attr_of(true),
            (grid.obj_of(best) == grid.obj_of(true)) & (best != NO_PAIR),
        ]
        flags = [is_seen, ~is_seen, is_seen & right, ~is_seen & right, *(hit.any(axis=1) for hit in hits)]
        at_bias = self.gaps <= (bias or 0.0)
        flags += [is_seen & right & ~at_bias, ~is_seen & right & at_bias]
        self._flags = np.stack(flags, axis=1).astype(np.float32)

    def __call__(self, counts: Counts) -> dict[str, Floats]:
        """Return each metric's `(draws,)` values for `(draws, n)` bootstrap counts."""
        seen, unseen, seen_right, unseen_right, pairs, attrs, objs, kept, won = self._sums(counts)
        metrics = {"seen": 100 * ratio(seen_right, seen), "unseen": 100 * ratio(unseen_right, unseen)}
        for suffix, curve in self._curves(counts, (seen, unseen)).items():
            metrics[f"hm{suffix}"] = curve.harmonic_means().max(axis=1)
            metrics[f"auc{suffix}"] = curve.area()
            if suffix == "_field":  # the field's best accuracies are those at its thinned biases
                metrics["seen_field"] = np.where(unseen > 0, 100 * curve.seen.max(axis=1), np.nan)
                metrics["unseen_field"] = 100 * curve.unseen.max(axis=1)
        deployed = Curve(ratio(kept, seen), ratio(won, unseen)).harmonic_means()
        metrics["hm_val"] = np.full(len(counts), np.nan) if self._bias is None else deployed
        plain = {"pair_acc": pairs, "attr_acc": attrs, "obj_acc": objs}
        return metrics | {name: 100 * ratio(hits, seen + unseen) for name, hits in plain.items()}

    def curves(self) -> Columns:
        """Return a table of points for plotting each calibration's seen-unseen curve.

        The table is empty unless there are images of both seen and unseen pairs.
        """
        table: Columns = {"calibration": [], "seen": [], "unseen": []}
        seen, unseen, *_ = self._sums(counts := once(len(self.gaps)))
        if not (seen and unseen):
            return table
        for suffix, curve in self._curves(counts, (seen, unseen)).items():
            outline = curve.outline(_CURVE_POINTS)
            table["calibration"] += [suffix[1:] or "paper"] * len(outline.seen)
            table["seen"] += (100 * outline.seen).tolist()
            table["unseen"] += (100 * outline.unseen).tolist()
        return table

    def _sums(self, counts: Counts) -> Floats:
        """Return `(flags, draws)` how many images of each draw have each of the flags in `_flags`."""
        return (counts.astype(np.float32) @ self._flags).T.astype(np.float64)

    def _curves(self, counts: Counts, sizes: tuple[Floats, Floats]) -> dict[str, Curve]:
        """Return each calibration's curve, keyed by the suffix of its metrics' names."""
        field, exact = self._exact.trace(counts, sizes, self._field_biases.thin(counts, np.inf), self._corners)
        if not self._is_thinned:
            return {"": exact, "_field": exact, "_exact": exact}
        curves = {"_field": field, "_exact": exact}
        if self._paper is None:
            return curves
        sweep, biases = self._paper
        return {"": sweep.trace(counts, sizes, biases.thin(counts, 0.0))[0]} | curves


def best_pairs(summary: Summary, *, k: int = 1, bias: float = 0.0) -> tuple[NDArray[np.int64], Floats]:
    """Return each image's `(n, k)` best pairs and their scores, after adding `bias` to the unseen pairs' scores.

    Of pairs with equal scores, the one with the lower number comes first.
    """
    pairs = summary.seen_pairs, summary.unseen_pairs
    return best_of(pairs, (summary.seen_scores, summary.unseen_scores + bias), k)
