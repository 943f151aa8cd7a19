"""Metrics of compositional zero-shot learning, from the images' summaries."""

import numpy as np
from numpy.typing import NDArray

from tasks.metrics import Metrics, Result, Table
from tasks.metrics.calibration import Curve, Flags, thin, trace_curve
from tasks.scoring.summary import SOFTMAX_TEMPERATURE, Summary

_CALIBRATIONS = ("", "_field", "_exact")
_FIELD_MARGIN = 1e-4
_CURVE_POINTS = 100


def czsl_result(summary: Summary, true_pairs: NDArray[np.int64], seen: Flags) -> Result:
    """All metrics of one method in one world, and its seen-unseen curves.

    Args:
        summary: The images' scores.
        true_pairs: `(n,)` their pairs.
        seen: `(A, O)` whether a pair has a training image.
    """
    is_seen = seen.ravel()[true_pairs]
    right = np.where(is_seen, summary.seen_pairs[:, 0], summary.unseen_pairs[:, 0]) == true_pairs
    curves = _curves(summary, is_seen, right) if 0 < is_seen.sum() < len(is_seen) else {}
    metrics: Metrics = {"seen": _percent(right[is_seen]), "unseen": _percent(right[~is_seen])}
    for suffix in _CALIBRATIONS:
        metrics[f"hm{suffix}"] = curves[suffix].best_harmonic_mean() if curves else None
        metrics[f"auc{suffix}"] = curves[suffix].area() if curves else None

    best, objects = best_pairs(summary), seen.shape[1]
    metrics["pair_acc"] = _percent(best == true_pairs)
    metrics["attr_acc"] = _percent(best // objects == true_pairs // objects)
    metrics["obj_acc"] = _percent(best % objects == true_pairs % objects)
    table: Table = {"calibration": [], "seen": [], "unseen": []}
    for suffix, curve in curves.items():
        outline = curve.outline(_CURVE_POINTS)
        table["calibration"] += [suffix[1:] or "paper"] * len(outline.seen)
        table["seen"] += (100 * outline.seen).tolist()
        table["unseen"] += (100 * outline.unseen).tolist()
    return Result(metrics, {"curves": table})


def best_pairs(summary: Summary) -> NDArray[np.int64]:
    """`(n,)` each image's best candidate with no bias; the first of equals."""
    seen, unseen = summary.seen_pairs[:, 0], summary.unseen_pairs[:, 0]
    gaps = summary.seen_scores[:, 0] - summary.unseen_scores[:, 0]
    return np.where((gaps > 0) | ((gaps == 0) & (seen < unseen)), seen, unseen)


def _curves(summary: Summary, is_seen: Flags, right: Flags) -> dict[str, Curve]:
    seen, unseen = summary.seen_scores[:, 0], summary.unseen_scores[:, 0]
    seen_value, unseen_value, true_value = np.exp(
        np.stack([seen, unseen, summary.true_scores]) / SOFTMAX_TEMPERATURE - summary.log_sum_exp
    )
    gaps = seen - unseen
    paper = np.append(thin((seen_value - true_value)[~is_seen]), 0.0)
    field = np.append(thin(gaps[~is_seen & right] - _FIELD_MARGIN), np.inf)
    return {
        "": trace_curve(seen_value - unseen_value, is_seen, right, paper),
        "_field": trace_curve(gaps, is_seen, right, field),
        "_exact": trace_curve(gaps, is_seen, right, np.append(gaps, -np.inf)),
    }


def _percent(right: Flags) -> float | None:
    return 100 * float(right.mean()) if len(right) else None
