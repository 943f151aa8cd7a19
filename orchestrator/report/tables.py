"""Turns a grid of scores into tables, and marks the winners as far as the bootstrap intervals allow."""

from collections.abc import Sequence

from orchestrator.report.document import Column, Digits, Mark, Table
from orchestrator.report.grid import Grid
from orchestrator.report.labels import labels_remark
from orchestrator.report.pivot import Key, Number, Pivot, Place
from orchestrator.runs.scores import Score, metrics_of, ranked, unbeaten

NOTES = {
    "hm_exact": (
        "hm is in the paper's calibration, and hm_exact is of the whole curve: compare methods by hm_exact. Beside the "
        "figures of other papers, set hm_field (--metric hm_field,auc_field)."
    ),
    "mi_obj_attr": (
        "mi_obj_attr depends on which pairs are seen, not on the model. The other two mi values saturate, at 10.36 "
        "a component, when there are fewer seen pairs than dimensions."
    ),
}


def metric_groups(scores: Sequence[Score], asked: Sequence[str]) -> list[list[str]]:
    """Return the metrics to show for the scores of one task, as one group per table.

    `asked` holds the names given to `--metric`. If it is empty, the task's usual metrics are shown.
    """
    first, known = scores[0], metrics_of(scores)
    usual = list(first.task.shown or known or ["variance"])
    usual += [metric for metric in known if metric.startswith("hm_exact@")]
    if "all" in asked:
        metrics = list(dict.fromkeys([*usual, *known]))
    else:
        metrics = [metric for metric in asked if metric in known] if known and asked else usual
    families: dict[str, list[str]] = {}
    for metric in metrics:
        families.setdefault(metric.partition("_")[0] if first.is_statistic else "", []).append(metric)
    return list(families.values())


def grid_table(grid: Grid, metrics: Sequence[str], digits: Digits) -> Table:
    """Return a grid as a table with a column for each method and metric, and with the best scores marked.

    Scores compete within their row or, if there is only one method, within their model.
    """
    axes, rows = grid.axes(), {(str(number),): row for number, row in enumerate(grid.rows)}
    places: dict[Place, Number] = {
        (key, (f"{method or ''} {labels_remark(row.scores[method])}".strip(), metric)): Number(
            row.scores[method], metric
        )
        for key, row in rows.items()
        for method in grid.methods
        for metric in (metrics if method in row.scores else ())
    }
    in_order = sorted(places, key=lambda place: grid.methods.index(places[place].score["method"]))
    columns: dict[Key, Column] = {(name, metric): Column(metric, name, metric) for _, (name, metric) in in_order}
    pivot = Pivot(["model", *axes], {key: row.labels(axes) for key, row in rows.items()}, columns, places)
    by_row = len(grid.methods) > 1
    best = pivot.winners(lambda place, number: place[0] if by_row else number.score["model"], _front)
    marks: dict[Place, Mark] = {place: "tied" if count > 1 else "best" for place, count in best.items()}
    marks |= {place: "overall" for place, count in pivot.winners(lambda *_: None, _front).items() if count == 1}
    return pivot.table(digits, marks, grid.title, grid.about(), spread=True, empty="")


def _front(scores: Sequence[Score], metric: str) -> list[Score]:
    """Return the scores that are not clearly behind any other, or nothing if no score is clearly behind."""
    found = unbeaten(scores, metric)
    return found if len(found) < len(ranked(scores, metric)) else []
