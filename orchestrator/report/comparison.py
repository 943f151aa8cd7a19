"""Builds tables that show a run's numbers beside those of the paper or of another run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.report.document import Column, Digits, Entry, Table
from orchestrator.report.labels import described, record_of
from orchestrator.report.pivot import entry_of
from orchestrator.runs.scores import Estimate, Score


@dataclass(frozen=True)
class Comparison:
    """One metric of one score, the `other` number that it is compared with, and `reasons` why they may differ."""

    score: Score
    metric: str
    other: Entry
    other_value: float | None
    difference: Estimate | None
    reasons: Sequence[str] = ()

    def entries(self, digits: Digits) -> list[Entry]:
        """Return three table entries: the run's number, the other number, and their difference."""
        difference = Entry()
        if found := self.difference:
            text = digits.number(found.value, statistic=self.score.is_statistic, signed=True)
            difference = Entry(text, digits.interval(found), "differs" if found.sign else "")
        return [entry_of(self.score, self.metric, digits), self.other, difference]

    def record(self, other: str) -> dict[str, Any]:
        """Return the comparison as a CSV row. `other` names the column that holds the other number."""
        names = (other, "difference", "difference_low", "difference_high")
        numbers = dict(zip(names, (self.other_value, *(self.difference or [None] * 3)), strict=True))
        return record_of(self.score, self.metric) | numbers | {"notes": " ".join(self.reasons)}


def comparison_table(
    title: str, other: str, compared: Sequence[Comparison], digits: Digits, notes: dict[str, int]
) -> Table:
    """Return a table with a row for each score, in which `other` heads the columns of the other numbers.

    `notes` maps each reason for a difference to its footnote number. New reasons are added to it in place.
    """
    metrics, places = list(dict.fromkeys(c.metric for c in compared)), {(c.score, c.metric): c for c in compared}
    headings, labels = described(list(dict.fromkeys(c.score for c in compared)))
    models = [words[0] for words in labels.values()]
    noted = any(c.reasons for c in compared)
    rows = []
    for score in sorted(labels, key=lambda score: models.index(score["model"])):
        of_score = [places.get((score, metric)) for metric in metrics]
        numbers = sorted({notes.setdefault(reason, len(notes) + 1) for c in of_score if c for reason in c.reasons})
        entries = [entry for c in of_score for entry in (c.entries(digits) if c else [Entry()] * 3)]
        note = f"[{','.join(map(str, numbers))}]" if numbers else ""
        rows.append(([*labels[score], note] if noted else labels[score], entries))
    columns = [Column(name, metric, metric) for metric in metrics for name in ("ours", other, "diff")]
    return Table(
        title, "", [*headings, "notes"] if noted else headings, columns, rows, [c.record(other) for c in compared]
    )
