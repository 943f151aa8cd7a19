"""Which metrics a report shows, and what a reader must know about them."""

from collections.abc import Sequence

from orchestrator.report.grid import Grid
from tasks.errors import InputError, suggest

_USUAL = {"czsl": ("hm", "unseen", "hm_exact"), "robustness": ("avg_acc", "worst_group_acc", "gap")}
NOTES = {
    "hm_exact": "hm is the paper's calibration. hm_exact does not depend on a method's scale: compare methods by it.",
    "mi_obj_attr": (
        "mi_obj_attr depends on which pairs are seen, not on the model. The other two mi values saturate, at 10.36 "
        "a component, when there are fewer seen pairs than dimensions."
    ),
}


def check_metrics(asked: Sequence[str], grids: Sequence[Grid]) -> None:
    """Refuse a metric that the run does not have."""
    known = list(dict.fromkeys(metric for grid in grids for metric in grid.metrics))
    for metric in asked:
        if known and metric not in (*known, "all"):
            raise InputError(f"--metric {metric}: the run has no such metric. {suggest(metric, [*known, 'all'])}")


def metric_groups(grid: Grid, asked: Sequence[str]) -> list[list[str]]:
    """The metrics to show, in groups that belong in one table."""
    if asked and "all" not in asked:
        metrics = [metric for metric in asked if metric in grid.metrics]
    else:
        usual = list(_USUAL.get(grid.task, ()))
        metrics = usual if usual and not asked else list(dict.fromkeys(usual + grid.metrics))
    if grid.task != "analysis":
        return [metrics] if metrics else []
    families: dict[str, list[str]] = {}
    for metric in metrics or ([] if asked else ["variance"]):
        families.setdefault(metric.partition("_")[0], []).append(metric)
    return list(families.values())
