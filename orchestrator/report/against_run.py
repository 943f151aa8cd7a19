"""A run beside another."""

from collections.abc import Iterator, Sequence
from statistics import mean

from orchestrator.report.comparison import Comparison, comparison_table
from orchestrator.report.document import Digits, Point, Section
from orchestrator.report.labels import PLACE, place_of
from orchestrator.report.tables import entry_of, metric_groups
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import LOWER_IS_BETTER, Score, distinct, grouped, scores_of
from tasks.errors import counted
from tasks.study.axes import CATEGORIES


def against_run(scores: Sequence[Score], other: Run, asked: Sequence[str], digits: Digits) -> list[Section]:
    """A summary, and tables of the scores that both runs have."""
    twins = _twins(distinct(scores), distinct(scores_of(other)))
    tables, everything = [], []
    for place, members in grouped(twins, PLACE).items():
        for metrics in metric_groups(members, asked):
            compared = [_beside(score, twins[score], metric, digits) for score in members for metric in metrics]
            tables.append(comparison_table(place_of(*place), "other", compared, digits, {}))
            everything += compared
    counts = f"{len(twins):,} of this run's {counted(len(distinct(scores)), 'result')} are also in {other.folder}"
    note = "A difference is this run minus the other. Its interval is paired, and needs the same test images."
    return [
        Section(f"Against {other.record['name']}", [Point(counts, list(_summary(everything, digits)))], summary=True),
        Section("Result by result", tables=tables, notes=[note]),
    ]


def _twins(ours: Sequence[Score], theirs: Sequence[Score]) -> dict[Score, Score]:
    """Of the same cell; or else the only ones with the same choices. A run's only model may have another name."""
    lone = all(len({score["model"] for score in side}) == 1 for side in (ours, theirs))
    twins: dict[Score, Score] = {}
    for names in (("cell",), CATEGORIES if lone else ("model", *CATEGORIES)):
        here, there = (grouped(side, (*PLACE, "method", *names)) for side in (ours, theirs))
        twins |= {own[0]: there[key][0] for key, own in here.items() if len(own) == len(there.get(key, ())) == 1}
    return {score: twins[score] for score in ours if score in twins}


def _beside(score: Score, twin: Score, metric: str, digits: Digits) -> Comparison:
    value = found.value if (found := twin.metrics.get(metric)) else None
    return Comparison(score, metric, entry_of(twin, metric, digits), value, score.minus(twin, metric))


def _summary(compared: Sequence[Comparison], digits: Digits) -> Iterator[str]:
    for metric in dict.fromkeys(c.metric for c in compared if not c.score.is_statistic):
        if found := [c.difference for c in compared if c.metric == metric and c.difference]:
            signs = [difference.sign * (-1 if metric in LOWER_IS_BETTER else 1) for difference in found]
            line = f"{metric}: {digits.number(mean(difference.value for difference in found), signed=True)} on average"
            if paired := sum(difference.low is not None for difference in found):
                line += f"; of {paired:,}, {signs.count(1):,} clearly better and {signs.count(-1):,} clearly worse"
            yield line
