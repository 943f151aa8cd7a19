"""The pivot, of which `orch table` makes its table and `orch report` its tables of results."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.planning.wording import option_word
from orchestrator.report.document import Column, Digits, Entry, Mark, Table
from orchestrator.report.labels import record_of
from orchestrator.runs.scores import Score
from tasks.study.methods import GIVEN

METRIC = "metric"

Key = tuple[str, ...]  # identifies a row or a column
Place = tuple[Key, Key]
Front = Callable[[Sequence[Score], str], list[Score]]  # returns those of some rival scores that win by a metric


class Number(NamedTuple):
    """One metric of one score."""

    score: Score
    metric: str

    def word(self, axis: str) -> str:
        """Return its value of an axis, as `--only` takes it. Each model's given scores are a method of their own."""
        if axis == "method" and self.score["method"] == GIVEN:
            return f"{GIVEN} of {self.score['model']}"
        return self.metric if axis == METRIC else option_word(self.score.about, axis)

    def words(self, axes: Sequence[str]) -> Key:
        """Return its values of several axes."""
        return tuple(map(self.word, axes))


@dataclass(frozen=True)
class Pivot:
    """Numbers in rows and columns, with at most one in each place.

    Attributes:
        headings: The headings of the label columns.
        rows: The labels of each row, in order.
        columns: The headings of each column, in order.
        places: The number in each place that has one.
    """

    headings: Sequence[str]
    rows: Mapping[Key, Sequence[str]]
    columns: Mapping[Key, Column]
    places: Mapping[Place, Number]

    def winners(self, contest_of: Callable[[Place, Number], Hashable], front: Front) -> dict[Place, int]:
        """Return the places that win, each with how many scores share its win.

        Numbers are rivals if they are of one metric, and `contest_of` gives the same value for them.
        """
        contests: dict[tuple[Hashable, str], dict[Place, Score]] = {}
        for place, number in self.places.items():
            contests.setdefault((contest_of(place, number), number.metric), {})[place] = number.score
        won: dict[Place, int] = {}
        for (_, metric), rivals in contests.items():
            best = front(list(dict.fromkeys(rivals.values())), metric)
            won |= {place: len(best) for place, score in rivals.items() if score in best}
        return won

    def table(
        self, digits: Digits, marks: Mapping[Place, Mark], title: str = "", about: str = "", *, spread: bool, empty: str
    ) -> Table:
        """Return the table, with `empty` in the places that have no number. `spread` is as for `entry_of`."""
        entries = {
            place: entry_of(*number, digits, marks.get(place, ""), spread=spread)
            for place, number in self.places.items()
        }
        rows = [
            (labels, [entries.get((row, column), Entry(empty)) for column in self.columns])
            for row, labels in self.rows.items()
        ]
        records = {number: record_of(*number) | {"mark": entries[place].mark} for place, number in self.places.items()}
        return Table(title, about, self.headings, list(self.columns.values()), rows, list(records.values()))


def entry_of(score: Score, metric: str, digits: Digits, mark: Mark = "", *, spread: bool = True) -> Entry:
    """Return the table entry for one metric of a score: its number, or else `failed`, `pending` or `-` (undefined).

    With `spread`, a mean over seeds or splits is followed by its standard deviation.
    """
    if (found := score.metrics.get(metric)) is None:
        return Entry("-" if score.metrics else score.state)
    numbers = [found.value, *([score.spread[metric]] if score.seeds and spread else [])]
    text = "±".join(digits.number(number, statistic=score.is_statistic) for number in numbers)
    return Entry(text, digits.interval(found), mark)
