"""The metrics that a run reports. Accuracies are in percent, and an undefined metric is None."""

from dataclasses import dataclass, field
from typing import Any

Metrics = dict[str, float | None]
Columns = dict[str, list[Any]]  # columns of JSON values


@dataclass(frozen=True)
class Result:
    """The result of one evaluation.

    Attributes:
        metrics: The value of each metric.
        tables: The data for plots, keyed by the name of the run's file that collects each table.
        chosen: The settings that were chosen on validation data.
        intervals: The 95% bootstrap interval of each metric that has one.
        outcomes: The content of the per-image outcomes file, if any, whose name is in the table `outcomes`. See
            `tasks.metrics.observations`.
        seconds: The time for which the cell was fitting and scoring the method.
    """

    metrics: Metrics
    tables: dict[str, Columns] = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    outcomes: bytes = field(default=b"", repr=False)
    seconds: float = field(default=0.0, compare=False)
