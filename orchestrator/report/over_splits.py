"""Builds the section that says which differences between results hold over a dataset's repeated splits."""

from collections.abc import Sequence

import numpy as np

from orchestrator.report.document import Column, Digits, Entry, Section, Table
from orchestrator.report.labels import PLACE, described, place_of
from orchestrator.report.pivot import entry_of
from orchestrator.runs.scores import Score, leaders

_NOTE = (
    "Differences are paired: they are taken split by split. One holds if its 95% interval excludes 0. That interval "
    "allows for the images that splits share (Nadeau and Bengio's corrected t), but not for the number of comparisons."
)


def over_splits(scores: Sequence[Score], digits: Digits) -> Section:
    """Return a ranking for each dataset, task and world that has repeated splits, with the paired differences."""
    rankings = leaders((score for score in scores if score.splits), PLACE)
    tables = [_ranking(place_of(*place), order, digits) for place, order in rankings.items() if len(order) > 1]
    return Section("Which differences hold over the splits", tables=tables, notes=[_NOTE], summary=True)


def _ranking(title: str, order: Sequence[Score], digits: Digits) -> Table:
    """Return a table with a row for each of the scores, which are in `order` from the best."""
    best, metric = order[0], str(order[0].headline)
    headings, labels = described(order)
    rows = []
    for rank, score in enumerate(order, start=1):
        behind = [Entry(), Entry(), Entry()]
        if score is not best and (leads := best.leads_by_split(score, metric)) and (lead := best.minus(score, metric)):
            text = f"{digits.number(lead.value)}±{digits.number(float(np.std(leads, ddof=1)))}"
            count = f"{sum(each > 0 for each in leads)} of {len(leads)}"
            behind = [Entry(text, digits.interval(lead)), Entry(count), Entry("yes" if lead.sign else "no")]
        leads_over = enumerate((score.minus(other, metric) for other in order[rank:]), start=rank + 1)
        beaten = Entry(_ranges([place for place, lead in leads_over if lead and lead.sign]))
        rows.append((labels[score], [Entry(str(rank)), entry_of(score, metric, digits), *behind, beaten]))
    columns = [Column("rank"), Column(metric)]
    columns += [Column(name, "behind the best") for name in ("by", "in splits", "holds")]
    return Table(
        title, f"{len(best.splits)} splits", headings, [*columns, Column("beats ranks")], rows, is_ranking=True
    )


def _ranges(numbers: Sequence[int]) -> str:
    """Write ascending numbers with runs shortened, as in `2, 4-7`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)) or "none"
