"""The numbers that a run reports. Accuracies are in percent, and what is undefined is None."""

Metrics = dict[str, float | None]
