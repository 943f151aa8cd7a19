"""Metrics of compositional zero-shot learning, from the images' summaries."""

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels
from tasks.metrics import Columns, Result
from tasks.metrics.bootstrap import Counts, Flags, Floats, once, ratio
from tasks.metrics.observations import Scored
from tasks.metrics.seen_unseen_curve import BiasSweep, Curve, Ordered
from tasks.scoring.summary import NO_PAIR, SOFTMAX_TEMPERATURE, Summary

_FIELD_MARGIN = 1e-4
_CURVE_POINTS = 100


def measure_pairs(scored: Scored[Summary]) -> Result:
    """Measure the task `czsl`. Each further number of guesses `k` adds metrics whose names end in `@k`."""
    summary, labels, validation = scored.observation, scored.labels, scored.validation
    biases = {k: choose_bias(validation, labels, k=k) if validation else None for k in (1, *scored.evaluation.top_k)}
    by_k = {k: CzslMetrics(summary, scored.true_pairs, labels.mask("train"), k=k, bias=biases[k]) for k in biases}

    def statistic(counts: Counts) -> dict[str, Floats]:
        return {
            f"{name}@{k}" if k > 1 else name: values
            for k, metrics in by_k.items()
            for name, values in metrics(counts).items()
        }

    best_scores = np.maximum(summary.seen_scores[:, 0], summary.unseen_scores[:, 0])
    outcomes = {
        "predicted": best_pairs(summary)[0][:, 0].astype(np.int32),
        "calibrated": best_pairs(summary, bias=biases[1] or 0.0)[0][:, 0].astype(np.int32),
        "bias": np.array(biases[1], np.float64),
        "lead": (best_scores - summary.true_scores).astype(np.float32),
        "right": by_k[1].right,
        "gap": by_k[1].gaps.astype(np.float32),
    }
    return scored.result(statistic, outcomes, {"curves": by_k[1].curves()})


def choose_bias(validation: Summary, labels: Labels, *, k: int = 1) -> float:
    """Return the bias that gives the validation images their best harmonic mean."""
    return CzslMetrics(validation, labels.pairs_of("val"), labels.mask("train"), k=k).best_bias()


class CzslMetrics:
    """The metrics of one method in one world, when an image is won if its pair is among the `k` best.

    Args:
        summary: The images' scores, for at least `k` candidates of each kind.
        true_pairs: `(n,)` their pairs.
        seen: `(A, O)` whether a pair has a training image.
        k: How many guesses an image has.
        bias: The one that was chosen on validation data, if any.

    Attributes:
        right: `(n,)` whether the true pair is among the `k` best of its kind.
        gaps: `(n,)` the bias at which it then enters or leaves the `k` best of all.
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
        self.gaps = seen_score - unseen_score

        def value(scores: Floats) -> Floats:
            return np.exp(scores / SOFTMAX_TEMPERATURE - summary.log_sum_exp)

        last_seen = summary.seen_scores[:, k - 1]
        self._exact = BiasSweep(self.gaps, is_seen, right)
        self._paper = BiasSweep(value(seen_score) - value(unseen_score), is_seen, right)
        self._paper_biases = Ordered(value(last_seen) - value(summary.true_scores), ~is_seen)
        self._field_biases = Ordered(last_seen - unseen_score - _FIELD_MARGIN, ~is_seen & right)
        self._has_softmax = not np.isnan(summary.log_sum_exp).any()
        self._corners, self._bias = self._exact.corners(), bias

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
        """Each metric's value in each draw."""
        seen, unseen, seen_right, unseen_right, pairs, attrs, objs, kept, won = self._sums(counts)
        metrics = {"seen": 100 * ratio(seen_right, seen), "unseen": 100 * ratio(unseen_right, unseen)}
        for suffix, curve in self._curves(counts, (seen, unseen)).items():
            metrics[f"hm{suffix}"] = curve.harmonic_means().max(axis=1)
            metrics[f"auc{suffix}"] = curve.area()
        deployed = Curve(ratio(kept, seen), ratio(won, unseen)).harmonic_means()
        metrics["hm_val"] = np.full(len(counts), np.nan) if self._bias is None else deployed
        plain = {"pair_acc": pairs, "attr_acc": attrs, "obj_acc": objs}
        return metrics | {name: 100 * ratio(hits, seen + unseen) for name, hits in plain.items()}

    def best_bias(self) -> float:
        """The bias that gives these images their `hm_exact`."""
        return self._exact.best_bias()

    def curves(self) -> Columns:
        """The outline of each calibration's curve, if the images are of both kinds."""
        table: Columns = {"calibration": [], "seen": [], "unseen": []}
        seen, unseen, *_ = self._sums(counts := once(len(self.gaps)))
        for suffix, curve in self._curves(counts, (seen, unseen)).items() if seen and unseen else ():
            outline = curve.outline(_CURVE_POINTS)
            table["calibration"] += [suffix[1:] or "paper"] * len(outline.seen)
            table["seen"] += (100 * outline.seen).tolist()
            table["unseen"] += (100 * outline.unseen).tolist()
        return table

    def _sums(self, counts: Counts) -> Floats:
        return (counts.astype(np.float32) @ self._flags).T.astype(np.float64)

    def _curves(self, counts: Counts, sizes: tuple[Floats, Floats]) -> dict[str, Curve]:
        paper = (
            {"": self._paper.trace(counts, sizes, self._paper_biases.thin(counts, 0.0))} if self._has_softmax else {}
        )
        return paper | {
            "_field": self._exact.trace(counts, sizes, self._field_biases.thin(counts, np.inf)),
            "_exact": self._exact.trace(counts, sizes, self._corners),
        }


def best_pairs(summary: Summary, *, k: int = 1, bias: float = 0.0) -> tuple[NDArray[np.int64], Floats]:
    """`(n, k)` each image's best candidates and their scores, `bias` added to the unseen ones; first of equals."""
    pairs = np.hstack([summary.seen_pairs, summary.unseen_pairs])
    scores = np.hstack([summary.seen_scores, summary.unseen_scores + bias])
    order = np.lexsort((pairs, -scores))[:, :k]
    return np.take_along_axis(pairs, order, axis=1), np.take_along_axis(scores, order, axis=1)
