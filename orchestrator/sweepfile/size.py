"""How large a sweep's grid is, found without expanding it."""

from collections.abc import Sequence

from orchestrator.sweepfile.schema import Experiment, Sweep
from orchestrator.sweepfile.search_space import Tuned
from tasks.catalog import is_aligned


def count_fits(sweep: Sweep) -> int:
    """About how many cells it has, with each trial of a tuned one counted, and a shared one for each experiment."""
    return sum(
        len(experiment.models or sweep.models) * len(experiment.datasets or sweep.datasets) * _per_subject(experiment)
        for experiment in sweep.experiments.values()
    )


def _per_subject(experiment: Experiment) -> int:
    def values(axis: Sequence[float | Tuned] | None) -> int:
        return sum(len(value.tune) if isinstance(value, Tuned) else 1 for value in axis or [0])

    weightings = sum(values(experiment.temperature) if is_aligned(name) else 1 for name in experiment.weighting)
    whitened = values(experiment.shrinkage) * values(experiment.strength)
    whitenings = sum(1 if name == "none" else whitened for name in experiment.whitening)
    samples = sum(len(experiment.seeds) if shots else 1 for shots in experiment.shots)
    fits = weightings * whitenings * samples * len(experiment.base_point) + ("texts" in experiment.source)
    return fits * len(experiment.geometry) * len(experiment.feasibility) * values(experiment.gls_shrinkage)
