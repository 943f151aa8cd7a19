"""Compares a run's numbers with the paper's published numbers, for `orch report --against paper`."""

from collections.abc import Iterator, Sequence
from statistics import mean

from orchestrator.report.comparison import Comparison, comparison_table
from orchestrator.report.differences import diagnose, differences
from orchestrator.report.document import Digits, Entry, Point, Section
from orchestrator.report.paper import TITLES, PublishedNumber, matches, published_numbers
from orchestrator.runs.scores import Estimate, Score

_TITLE = "Against the paper"


def against_paper(scores: Sequence[Score], asked: Sequence[str], digits: Digits) -> list[Section]:
    """Return a summary, and the paper's tables with the run's value, the published value and their difference.

    `asked` names the metrics to compare. If it is empty or contains `all`, every published metric is compared.
    The tables leave out pending results, which would bury the others after a run of a few of the paper's cells.
    """
    found = matches(scores)
    wanted = [f for f in published_numbers() if f.key in found and (not asked or "all" in asked or f.metric in asked)]
    if not wanted:
        words = "Nothing to compare: this run has none of the paper's models on one of its datasets, with its settings."
        return [Section(_TITLE, [Point(words)], summary=True)]
    parts: dict[str, list[Comparison]] = {}
    for target in wanted:
        for score in found[target.key]:
            if score.state != "pending":
                title = f"Table {target.table}: {TITLES[target.table]} on {score['dataset']}"
                parts.setdefault(title, []).append(_compare(score, target, digits))
    notes: dict[str, int] = {}
    tables = [comparison_table(title, "paper", compared, digits, notes) for title, compared in parts.items()]
    points = list(_summary([_compare(found[target.key][0], target, digits) for target in wanted], digits))
    warnings = dict.fromkeys(text for f in wanted for applies, text in diagnose(found[f.key][0], f) if applies)
    return [
        Section(_TITLE, [*points, *(Point(f"warning: {text}") for text in warnings)], summary=True),
        Section("Figure by figure", tables=tables, notes=[f"[{number}] {text}" for text, number in notes.items()]),
    ]


def _compare(score: Score, target: PublishedNumber, digits: Digits) -> Comparison:
    difference = None
    if ours := score.metrics.get(target.metric):
        difference = Estimate(ours.value - target.value, *(end - target.value for end in ours[1:] if end is not None))
    entry = Entry(digits.number(target.value, statistic=score.is_statistic))
    return Comparison(score, target.metric, entry, target.value, difference, differences(score, target))


def _summary(compared: Sequence[Comparison], digits: Digits) -> Iterator[Point]:
    """Yield how many published numbers were compared, and how well the accuracies agree overall and by model."""

    def agreement(some: Sequence[Comparison]) -> str:
        found = [c.difference for c in some if c.difference]
        inside = sum(d.low is not None and not d.sign for d in found)
        apart = digits.number(mean(abs(d.value) for d in found))
        return f"{inside:,} of {len(found):,} within our 95% interval; {apart} points apart on average"

    done = [c for c in compared if c.difference]
    lacking = f", and {len(compared) - len(done):,} failed, pending or undefined" if len(done) < len(compared) else ""
    yield Point(f"{len(done):,} of the {len(published_numbers()):,} published figures compared{lacking}")
    if accuracies := [c for c in done if not c.score.is_statistic]:
        models = dict.fromkeys(c.score["model"] for c in accuracies)
        lines = [f"{model}: {agreement([c for c in accuracies if c.score['model'] == model])}" for model in models]
        yield Point(f"Accuracies: {agreement(accuracies)}", lines if len(lines) > 1 else [])
