"""The numbers that a run reports. Accuracies are in percent, and what is undefined is None."""

from dataclasses import dataclass, field
from typing import Any

Metrics = dict[str, float | None]
Columns = dict[str, list[Any]]  # columns of JSON values


@dataclass(frozen=True)
class Result:
    """One evaluation's outcome.

    Attributes:
        metrics: Its numbers.
        tables: What figures are drawn from, by the name of the run's file that gathers them.
        chosen: The settings that were chosen on validation data.
        intervals: The 95% interval of each number that has one.
        outcomes: The content of the file that its table `outcomes` names, if any. See `tasks.metrics.outcomes`.
    """

    metrics: Metrics
    tables: dict[str, Columns] = field(default_factory=dict)
    chosen: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    outcomes: bytes = field(default=b"", repr=False)
