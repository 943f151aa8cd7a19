"""What scoring leaves of a split's images, and the metrics that follow from it. No torch is needed from here on."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.catalog import CRITERIA
from tasks.datasets.labels import Labels, Split
from tasks.metrics import Metrics, Result, Table
from tasks.metrics.bootstrap import Counts, Floats, Statistic, interval, once, resample
from tasks.metrics.czsl import CzslMetrics, best_pairs
from tasks.metrics.outcomes import outcomes_name, pack_outcomes
from tasks.metrics.robustness import RobustnessMetrics
from tasks.scoring.summary import Guesses, Summary

Observation = Summary | Guesses  # in `czsl`, and in `robustness`


def join(parts: Sequence[Observation]) -> Observation:
    """The observation of the images of all `parts`, which are of one kind, in order."""
    return type(parts[0])(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))


def choose_bias(validation: Summary, labels: Labels, *, k: int = 1) -> float:
    """The bias with the best harmonic mean on the validation images."""
    return CzslMetrics(validation, labels.pairs_of("val"), labels.mask("train"), k=k).best_bias()


def criterion(validation: Observation, labels: Labels) -> float:
    """The number by which the validation split chooses."""
    return (
        measure(validation, labels, "val").metrics[
            CRITERIA["czsl" if isinstance(validation, Summary) else "robustness"]
        ]
        or 0.0
    )


def measure(
    observation: Observation,
    labels: Labels,
    split: Split,
    validation: Observation | None = None,
    top_k: Sequence[int] = (),
) -> Result:
    """The result of the task that made the observation. Only the test split's has intervals, tables and outcomes."""
    pairs, tables = labels.pairs_of(split), dict[str, Table]()
    statistics: dict[str, Statistic] = {}
    if isinstance(observation, Summary):
        biases = {
            k: choose_bias(validation, labels, k=k) if isinstance(validation, Summary) else None for k in (1, *top_k)
        }
        by_k = {k: CzslMetrics(observation, pairs, labels.mask("train"), k=k, bias=bias) for k, bias in biases.items()}
        statistics |= {(f"@{k}" if k > 1 else ""): metrics for k, metrics in by_k.items()}
        tables["curves"], arrays = by_k[1].curves(), _outcomes(observation, by_k[1], biases[1])
    else:
        right = observation.objects == pairs % labels.shape[1]
        statistics[""] = RobustnessMetrics(right, pairs, labels.pairs_of("train"))
        arrays = {
            "right": right,
            "predicted": observation.objects.astype(np.int32),
            "lead": observation.leads.astype(np.float32),
        }

    def statistic(counts: Counts) -> dict[str, Floats]:
        return {name + suffix: values for suffix, own in statistics.items() for name, values in own(counts).items()}

    metrics: Metrics = {
        name: None if np.isnan(one[0]) else float(one[0]) for name, one in statistic(once(len(pairs))).items()
    }
    if split != "test":
        return Result(metrics)
    draws = resample(statistic, len(pairs))
    found = {name: interval(value, draws[name]) for name, value in metrics.items() if value is not None}
    tables["outcomes"] = {"file": [outcomes_name(outcomes := pack_outcomes(arrays, draws))]}
    return Result(metrics, tables, {}, {name: bounds for name, bounds in found.items() if bounds}, outcomes)


def _outcomes(summary: Summary, metrics: CzslMetrics, bias: float | None) -> dict[str, NDArray[Any]]:
    best = np.maximum(summary.seen_scores[:, 0], summary.unseen_scores[:, 0])
    return {
        "predicted": best_pairs(summary)[0][:, 0].astype(np.int32),
        "calibrated": best_pairs(summary, bias=bias or 0.0)[0][:, 0].astype(np.int32),
        "bias": np.array(bias, np.float64),
        "lead": (best - summary.true_scores).astype(np.float32),
        "right": metrics.right,
        "gap": metrics.gaps.astype(np.float32),
    }
