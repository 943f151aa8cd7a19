"""Turns a grid of scores into tables, and marks the winners as far as the bootstrap intervals allow."""

from collections.abc import Sequence

from orchestrator.report.document import Column, Digits, Entry, Mark, Table
from orchestrator.report.grid import Grid
from orchestrator.report.labels import record_of
from orchestrator.runs.scores import Score, grouped, metrics_of, ranked, unbeaten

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


def metric_groups(scores: Sequence[Score], asked: Sequence[str], for_csv: bool) -> list[list[str]]:
    """Return the metrics to show for the scores of one task, as one group per table.

    `asked` holds the names given to `--metric`. If it is empty, the task's usual metrics are shown.
    """
    first, known = scores[0], metrics_of(scores)
    usual = list((for_csv and first.task.in_csv) or first.task.shown or known or ["variance"])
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
    """Return a grid as a table with a column for each method and metric, and with the best scores marked."""
    axes, places = grid.axes(), [(method, metric) for method in grid.methods for metric in metrics]
    overall = {metric: front(grid.scores, metric) for metric in metrics}
    contests = list(map(tuple, _rivals(grid)))
    fronts = {(rivals, metric): front(rivals, metric) for rivals in set(contests) for metric in metrics}
    rows, records = [], {}
    for row, rivals in zip(grid.rows, contests, strict=True):
        entries = []
        for method, metric in places:
            if (score := row.scores.get(method)) is None:
                entries.append(Entry())
                continue
            best = fronts[rivals, metric]
            mark: Mark = "" if score not in best else "tied" if len(best) > 1 else "best"
            entries.append(entry_of(score, metric, digits, "overall" if overall[metric] == [score] else mark))
            records[score, metric] = record_of(score, metric) | {"mark": entries[-1].mark}
        rows.append((row.labels(axes), entries))
    columns = [Column(metric, method or "", metric) for method, metric in places]
    return Table(grid.title, grid.about(), ["model", *axes], columns, rows, list(records.values()))


def entry_of(score: Score, metric: str, digits: Digits, mark: Mark = "", *, spread: bool = True) -> Entry:
    """Return the table entry for one metric of a score: its number, or else `failed`, `pending` or `-` (undefined)."""
    if (found := score.metrics.get(metric)) is None:
        return Entry("-" if score.metrics else score.state)
    numbers = [found.value, *([score.spread[metric]] if score.seeds and spread else [])]
    text = "±".join(digits.number(number, statistic=score.is_statistic) for number in numbers)
    return Entry(text, digits.interval(found), mark)


def front(scores: Sequence[Score], metric: str) -> list[Score]:
    """Return the scores that are not clearly behind any other, or nothing if no score is clearly behind."""
    found = unbeaten(scores, metric)
    return found if len(found) < len(ranked(scores, metric)) else []


def _rivals(grid: Grid) -> list[list[Score]]:
    """Return the scores that compete for each row's marks: the row's own, or with only one method, its model's."""
    if len(grid.methods) > 1:
        return [list(row.scores.values()) for row in grid.rows]
    models = grouped(grid.scores, ("model",))
    return [models[row.settings["model"],] for row in grid.rows]
