"""Tables of our numbers beside others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.report.document import Column, Digits, Entry, Table
from orchestrator.report.labels import described, record_of
from orchestrator.report.tables import entry_of
from orchestrator.runs.scores import Estimate, Score


@dataclass(frozen=True)
class Comparison:
    """One of our numbers, what it is compared with, and what may explain the `difference`."""

    score: Score
    metric: str
    other: Entry
    other_value: float | None
    difference: Estimate | None
    reasons: Sequence[str] = ()

    def entries(self, digits: Digits) -> list[Entry]:
        """Ours, the other, and the difference."""
        difference = Entry()
        if found := self.difference:
            text = digits.number(found.value, statistic=self.score.is_statistic, signed=True)
            difference = Entry(text, digits.interval(found), "differs" if found.sign else "")
        return [entry_of(self.score, self.metric, digits), self.other, difference]

    def record(self, other: str) -> dict[str, Any]:
        """The same by column."""
        names = (other, "difference", "difference_low", "difference_high")
        numbers = dict(zip(names, (self.other_value, *(self.difference or [None] * 3)), strict=True))
        return record_of(self.score, self.metric) | numbers | {"notes": " ".join(self.reasons)}


def comparison_table(
    title: str, other: str, compared: Sequence[Comparison], digits: Digits, notes: dict[str, int]
) -> Table:
    """A row for each score. A reason that is not yet among `notes` gets the next number there."""
    metrics, places = list(dict.fromkeys(c.metric for c in compared)), {(c.score, c.metric): c for c in compared}
    headings, labels = described(list(dict.fromkeys(c.score for c in compared)))
    models, noted, rows = [words[0] for words in labels.values()], any(c.reasons for c in compared), []
    for score in sorted(labels, key=lambda score: models.index(score["model"])):
        own = [places.get((score, metric)) for metric in metrics]
        numbers = sorted({notes.setdefault(reason, len(notes) + 1) for c in own if c for reason in c.reasons})
        entries = [entry for c in own for entry in (c.entries(digits) if c else [Entry()] * 3)]
        note = f"[{','.join(map(str, numbers))}]" if numbers else ""
        rows.append(([*labels[score], note] if noted else labels[score], entries))
    columns = [Column(name, metric, metric) for metric in metrics for name in ("ours", other, "diff")]
    return Table(
        title, "", [*headings, "notes"] if noted else headings, columns, rows, [c.record(other) for c in compared]
    )
