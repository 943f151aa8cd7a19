"""Builds the section that lists the best few results on each dataset, with the columns that the field's tables have."""

from collections.abc import Sequence

from orchestrator.report.document import Column, Digits, Entry, Section, Table
from orchestrator.report.labels import PLACE, described, place_of, without_defaults
from orchestrator.report.pivot import entry_of
from orchestrator.runs.group_labels import GROUP_LABELS
from orchestrator.runs.groups import Groups
from orchestrator.runs.scores import Score, leaders, unbeaten

# How many results a ranking lists, by the number of rankings. One or two rankings then fit on a screen.
_ROWS, _USUAL_ROWS = {1: 12, 2: 3}, 5


def rankings(scores: Sequence[Score], digits: Digits, *, whole: bool) -> Section:
    """Return a ranking for each dataset, task and world. Unless `whole`, each has only its best few results."""
    places = leaders(scores, PLACE)
    most = None if whole else _ROWS.get(len(places), _USUAL_ROWS)
    tables = [_ranking(place_of(*place), order, most, digits) for place, order in places.items()]
    notes = list(dict.fromkeys(order[0].task.explanation for order in places.values()))
    if any(score.seeds for order in places.values() for score in order[:most]):
        notes.append("A row with ± has means over splits or seeds, and a standard deviation.")
    return Section("The best results", tables=tables, notes=list(filter(None, notes)))


def _ranking(title: str, order: Sequence[Score], most: int | None, digits: Digits) -> Table:
    """Return the table of the first `most` scores of a ranking."""
    best, headline = order[0], str(order[0].headline)
    metrics = {name: heading for name, heading in best.task.in_brief.items() if best.metrics.get(name)}
    metrics.setdefault(headline, headline)
    columns = [Column(heading, part=name) for name, heading in metrics.items()]
    if best.task.has_worst_group:
        columns.append(Column("worst group (images)", part="group"))
        columns.append(Column("group labels", part="labels"))
    if len(order) > 1:
        columns.append(Column("behind", part="behind"))
    headings, labels = described(order, with_remark=False)
    start = 1 if len({score["model"] for score in order}) == 1 else 0  # the model is then named in the subtitle
    rows, leading = [], unbeaten(order[:most], headline)
    for score in order[:most]:
        entries = [entry_of(score, metric, digits, spread=metric == headline) for metric in metrics]
        if best.task.has_worst_group:
            entries += [Entry(_worst_group(score), is_text=True), Entry(score[GROUP_LABELS], is_text=True)]
        if len(order) > 1:
            entries.append(Entry("" if score is best else "unclear" if score in leading else "clearly"))
        rows.append((without_defaults(score, labels[score])[start:], entries))
    about = [best["model"]] if start else []
    if len(rows) < len(order):
        about.append(f"the best {len(rows)} of {len(order):,}")
    headings = ["" if heading not in ("model", "method") else heading for heading in headings[start:]]
    return Table(title, ", ".join(about), headings, columns, rows, is_ranking=True)


def _worst_group(score: Score) -> str:
    """Name the pair on whose test images a score is least accurate, with their number. The largest wins a tie."""
    found = set()
    for single in score.seeds or [score]:
        tested = single.run.test_images(single["model"], single["dataset"], single["split_seed"])
        groups = (
            Groups(*tested).accuracies(single.run, single.outcomes, single["task"])
            if tested and single.outcomes
            else None
        )
        if groups is None:
            return "-"
        worst = groups.filter(kind="pair").sort("accuracy", "count", descending=[False, True], maintain_order=True)
        found.add("{attr} {obj} ({count:,})".format(**worst.row(0, named=True)))
    return found.pop() if len(found) == 1 else "it varies"
