"""What scoring leaves of a split's images, and the metrics that follow from it. No torch is needed from here on."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, Split
from tasks.metrics import Metrics, Result, Table
from tasks.metrics.bootstrap import Statistic, interval, once, resample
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


def measure(observation: Observation, labels: Labels, split: Split, validation: Observation | None = None) -> Result:
    """The result of the task that made the observation. Only the test split's has intervals and outcomes."""
    pairs, tables = labels.pairs_of(split), dict[str, Table]()
    statistic: Statistic
    arrays: dict[str, NDArray[Any]]
    if isinstance(observation, Summary):
        bias = choose_bias(validation, labels) if isinstance(validation, Summary) else None
        statistic = czsl = CzslMetrics(observation, pairs, labels.mask("train"), bias=bias)
        tables["curves"] = czsl.curves()
        predicted = best_pairs(observation)[:, 0]
        leads = np.maximum(observation.seen_scores[:, 0], observation.unseen_scores[:, 0]) - observation.true_scores
        arrays = {"right": czsl.right, "gap": czsl.gaps.astype(np.float32), "bias": np.array(bias, np.float64)}
    else:
        predicted, leads = observation.objects, observation.leads
        arrays = {"right": predicted == pairs % labels.shape[1]}
        statistic = RobustnessMetrics(arrays["right"], pairs, labels.pairs_of("train"))
    metrics: Metrics = {
        name: None if np.isnan(values[0]) else float(values[0]) for name, values in statistic(once(len(pairs))).items()
    }
    if split != "test":
        return Result(metrics)
    draws = resample(statistic, len(pairs))
    found = {name: interval(value, draws[name]) for name, value in metrics.items() if value is not None}
    outcomes = pack_outcomes(
        arrays | {"predicted": predicted.astype(np.int32), "lead": leads.astype(np.float32)}, draws
    )
    tables["outcomes"] = {"file": [outcomes_name(outcomes)]}
    return Result(metrics, tables, {}, {name: bounds for name, bounds in found.items() if bounds}, outcomes)
