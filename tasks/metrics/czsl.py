"""The metrics of compositional zero-shot learning (the task `czsl`), computed from each image's `Summary`.

A calibration is a choice of biases at which to trace the seen-unseen curve. There are three: the paper's (`hm`, `auc`),
that of the rest of the literature (`hm_field`, `auc_field`), and the exact one (`hm_exact`, `auc_exact`).
`docs/method.md` defines them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels
from tasks.metrics import Columns, Result
from tasks.metrics.bootstrap import Counts, Flags, Floats, once, ratio
from tasks.metrics.observations import Scored
from tasks.metrics.seen_unseen_curve import BiasSweep, Curve, Ordered
from tasks.scoring.summary import NO_PAIR, Summary

_FIELD_MARGIN = 1e-4
_CURVE_POINTS = 100


def measure_pairs(scored: Scored[Summary]) -> Result:
    """Measure the task `czsl`. Each `k` in the evaluation's `top_k` adds metrics whose names end in `@k`."""
    summary, labels, validation = scored.observation, scored.labels, scored.validation
    biases = {k: choose_bias(validation, labels, k=k) if validation else None for k in (1, *scored.evaluation.top_k)}
    by_k = {k: CzslMetrics(summary, scored.true_pairs, labels.mask("train"), k=k, bias=biases[k]) for k in biases}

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


def choose_bias(validation: Summary, labels: Labels, *, k: int = 1) -> float:
    """Return the bias that gives the validation images their best harmonic mean."""
    return CzslMetrics(validation, labels.pairs_of("val"), labels.mask("train"), k=k).best_bias()


class CzslMetrics:
    """The metrics of one method in one world. An image counts as correct if its true pair is among the `k` best.

    The two kinds of pair are seen and unseen.

    Args:
        summary: The images' scores, for at least `k` candidates of each kind.
        true_pairs: `(n,)` each image's true pair.
        seen: `(A, O)` whether a pair has a training image.
        k: How many guesses an image has.
        bias: The bias that was chosen on validation data, if any.

    Attributes:
        right: `(n,)` whether the true pair is among the `k` best of its own kind.
        gaps: `(n,)` for an image that is `right`, the bias at which its true pair enters (if unseen) or leaves (if
            seen) the `k` best of all pairs.
    """

    def __init__(
        self, summary: Summary, true_pairs: NDArray[np.int64], seen: Flags, *, k: int = 1, bias: float | None = None
    ) -> None:
        is_seen, objects = seen.ravel()[true_pairs], seen.shape[1]
        found = (
            np.where(is_seen[:, None], summary.seen_pairs[:, :k], summary.unseen_pairs[:, :k]) == true_pairs[:, None]
        )
        self.right = right = np.asarray(found.any(axis=1))
        # With r pairs of its own kind ahead of it, the true pair has to beat the (k - r)-th of the other kind.
        images, own = np.arange(len(found)), found.argmax(axis=1)
        seen_score = summary.seen_scores[images, np.where(is_seen, own, k - 1 - own)]
        unseen_score = summary.unseen_scores[images, np.where(is_seen, k - 1 - own, own)]
        self.gaps = _margin(seen_score, unseen_score)

        last_seen, softmax = summary.seen_scores[:, k - 1], summary.softmax
        self._exact = BiasSweep(self.gaps, is_seen, right)
        self._paper = BiasSweep(softmax(seen_score) - softmax(unseen_score), is_seen, right)
        self._paper_biases = Ordered(softmax(last_seen) - softmax(summary.true_scores), ~is_seen)
        self._field_biases = Ordered(_margin(last_seen, unseen_score) - _FIELD_MARGIN, ~is_seen & right)
        self._has_softmax = not np.isnan(summary.softmax_sum).any()
        self._bends, self._bias = self._exact.bends(), bias

        best, true = best_pairs(summary, k=k)[0], true_pairs[:, None]
        hits = [
            best == true,
            best // objects == true // objects,
            (best % objects == true % objects) & (best != NO_PAIR),
        ]
        flags = [is_seen, ~is_seen, is_seen & right, ~is_seen & right, *(hit.any(axis=1) for hit in hits)]
        at_bias = self.gaps <= (bias or 0.0)
        flags += [is_seen & right & ~at_bias, ~is_seen & right & at_bias]
        self._flags = np.stack(flags, axis=1).astype(np.float32)

    def __call__(self, counts: Counts) -> dict[str, Floats]:
        """Return each metric's `(draws,)` values for `(draws, n)` bootstrap counts."""
        seen, unseen, seen_right, unseen_right, pairs, attrs, objs, kept, won = self._sums(counts)
        metrics = {"seen": 100 * ratio(seen_right, seen), "unseen": 100 * ratio(unseen_right, unseen)}
        for suffix, curve in self._curves(counts, (seen, unseen), self._bends).items():
            metrics[f"hm{suffix}"] = curve.harmonic_means().max(axis=1)
            metrics[f"auc{suffix}"] = curve.area()
        deployed = Curve(ratio(kept, seen), ratio(won, unseen)).harmonic_means()
        metrics["hm_val"] = np.full(len(counts), np.nan) if self._bias is None else deployed
        plain = {"pair_acc": pairs, "attr_acc": attrs, "obj_acc": objs}
        return metrics | {name: 100 * ratio(hits, seen + unseen) for name, hits in plain.items()}

    def best_bias(self) -> float:
        """Return the bias at which these images reach their best harmonic mean, `hm_exact`."""
        return self._exact.best_bias()

    def curves(self) -> Columns:
        """Return a table of points for plotting each calibration's seen-unseen curve.

        The table is empty unless there are images of both seen and unseen pairs.
        """
        table: Columns = {"calibration": [], "seen": [], "unseen": []}
        seen, unseen, *_ = self._sums(counts := once(len(self.gaps)))
        if not (seen and unseen):
            return table
        for suffix, curve in self._curves(counts, (seen, unseen), self._exact.corners()).items():
            outline = curve.outline(_CURVE_POINTS)
            table["calibration"] += [suffix[1:] or "paper"] * len(outline.seen)
            table["seen"] += (100 * outline.seen).tolist()
            table["unseen"] += (100 * outline.unseen).tolist()
        return table

    def _sums(self, counts: Counts) -> Floats:
        """Return `(flags, draws)` how many images of each draw have each of the flags in `_flags`."""
        return (counts.astype(np.float32) @ self._flags).T.astype(np.float64)

    def _curves(self, counts: Counts, sizes: tuple[Floats, Floats], exact_biases: Floats) -> dict[str, Curve]:
        """Return each calibration's curve, keyed by the suffix of its metrics' names."""
        field, exact = self._exact.trace(counts, sizes, self._field_biases.thin(counts, np.inf), exact_biases)
        paper = (
            {"": self._paper.trace(counts, sizes, self._paper_biases.thin(counts, 0.0))[0]} if self._has_softmax else {}
        )
        return paper | {"_field": field, "_exact": exact}


def best_pairs(summary: Summary, *, k: int = 1, bias: float = 0.0) -> tuple[NDArray[np.int64], Floats]:
    """Return each image's `(n, k)` best pairs and their scores, after adding `bias` to the unseen pairs' scores.

    Of pairs with equal scores, the one with the lower number comes first.
    """
    pairs = np.hstack([summary.seen_pairs, summary.unseen_pairs])
    scores = np.hstack([summary.seen_scores, summary.unseen_scores + bias])
    order = np.lexsort((pairs, -scores))[:, :k]
    return np.take_along_axis(pairs, order, axis=1), np.take_along_axis(scores, order, axis=1)
