"""What scoring leaves of a split's images, and the metrics that follow from it. No torch is needed from here on."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, Split
from tasks.metrics import Result
from tasks.metrics.czsl import czsl_result
from tasks.metrics.robustness import robustness_metrics
from tasks.scoring.summary import Summary

# In `czsl` each image's summary; in `robustness` its predicted object.
Observation = Summary | NDArray[np.int64]


def join(parts: Sequence[Observation]) -> Observation:
    """The observation of the images of all `parts`, which are of one kind, in order."""
    if summaries := [astuple(part) for part in parts if isinstance(part, Summary)]:
        return Summary(*map(np.concatenate, zip(*summaries, strict=True)))
    return np.concatenate([part for part in parts if not isinstance(part, Summary)])


def measure(observation: Observation, labels: Labels, split: Split) -> Result:
    """The result of the task that made the observation."""
    pairs = labels.pairs_of(split)
    if isinstance(observation, Summary):
        return czsl_result(observation, pairs, labels.mask("train"))
    return Result(robustness_metrics(observation == pairs % labels.shape[1], pairs, labels.pairs_of("train")))
