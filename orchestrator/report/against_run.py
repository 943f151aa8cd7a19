"""Compares a run with another run, for `orch report --against RUN`."""

from collections.abc import Iterator, Sequence
from statistics import mean

from orchestrator.report.comparison import Comparison, comparison_table
from orchestrator.report.document import Digits, Point, Section
from orchestrator.report.labels import PLACE, place_of
from orchestrator.report.pivot import entry_of
from orchestrator.report.tables import metric_groups
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import LOWER_IS_BETTER, Score, distinct, grouped, scores_of
from tasks.errors import counted
from tasks.study.axes import CATEGORIES


def against_run(scores: Sequence[Score], other: Run, asked: Sequence[str], digits: Digits) -> list[Section]:
    """Return a summary, and tables that compare the scores that both runs have on the `asked` metrics."""
    matched = _match_scores(distinct(scores), distinct(scores_of(other)))
    tables, everything = [], []
    for place, members in grouped(matched, PLACE).items():
        for metrics in metric_groups(members, asked):
            compared = [_compare(score, matched[score], metric, digits) for score in members for metric in metrics]
            tables.append(comparison_table(place_of(*place), "other", compared, digits, {}))
            everything += compared
    counts = f"{len(matched):,} of this run's {counted(len(distinct(scores)), 'result')} are also in {other.folder}"
    note = "A difference is this run minus the other. Its interval is paired, and needs the same test images."
    return [
        Section(f"Against {other.record['name']}", [Point(counts, list(_summary(everything, digits)))], summary=True),
        Section("Result by result", tables=tables, notes=[note]),
    ]


def _match_scores(ours: Sequence[Score], theirs: Sequence[Score]) -> dict[Score, Score]:
    """Map each of our scores to its counterpart in the other run, where it has one.

    Counterparts share their dataset, task, world and method. They also have the same cell id, or are the only score on
    each side with their model and their values of the `CATEGORIES` axes. If each run has just one model, the two
    models' names may differ.
    """
    lone = all(len({score["model"] for score in side}) == 1 for side in (ours, theirs))
    matched: dict[Score, Score] = {}
    for names in (("cell",), CATEGORIES if lone else ("model", *CATEGORIES)):
        here, there = (grouped(side, (*PLACE, "method", *names)) for side in (ours, theirs))
        matched |= {
            found[0]: there[key][0] for key, found in here.items() if len(found) == len(there.get(key, ())) == 1
        }
    return {score: matched[score] for score in ours if score in matched}


def _compare(score: Score, counterpart: Score, metric: str, digits: Digits) -> Comparison:
    value = found.value if (found := counterpart.metrics.get(metric)) else None
    return Comparison(score, metric, entry_of(counterpart, metric, digits), value, score.minus(counterpart, metric))


def _summary(compared: Sequence[Comparison], digits: Digits) -> Iterator[str]:
    """Yield a line for each accuracy metric: the mean difference, and how many results are clearly better or worse."""
    for metric in dict.fromkeys(c.metric for c in compared if not c.score.is_statistic):
        if found := [c.difference for c in compared if c.metric == metric and c.difference]:
            signs = [difference.sign * (-1 if metric in LOWER_IS_BETTER else 1) for difference in found]
            line = f"{metric}: {digits.number(mean(difference.value for difference in found), signed=True)} on average"
            if paired := sum(difference.low is not None for difference in found):
                line += f"; of {paired:,}, {signs.count(1):,} clearly better and {signs.count(-1):,} clearly worse"
            yield line
