"""Says which results are significantly ahead of which. Every verdict of a report comes from here."""

from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

from orchestrator.report.document import SIGNIFICANT, Digits, Entry, Point, Section, Table, number_of
from orchestrator.report.names import LABEL_HEADINGS, labels_of, place_name
from orchestrator.runs.files import group_accuracies
from orchestrator.runs.record import GROUP_LABELS
from orchestrator.runs.scores import LOWER_IS_BETTER, Estimate, Score, ranked, rankings
from tasks.errors import counted
from tasks.metrics.bootstrap import LEAST_DRAWN_PAIRS

AHEAD, BEHIND, NOT_SIGNIFICANT, NOT_TESTED = "ahead", "behind", "not significant", "not tested"

# How many results a brief ranking lists, by the number of rankings. One or two rankings then fit on a screen.
_ROWS, _USUAL_ROWS = {1: 12, 2: 3}, 5


def verdict(difference: Estimate | None, metric: str) -> str:
    """Say whether one result is significantly `AHEAD` of another or `BEHIND` it, given their difference."""
    if difference is None or difference.low is None:
        return NOT_TESTED
    sign = -difference.sign if metric in LOWER_IS_BETTER else difference.sign
    return {1: AHEAD, 0: NOT_SIGNIFICANT, -1: BEHIND}[sign]


def tally(differences: Sequence[Estimate | None], metric: str) -> str:
    """Count the verdicts on some differences, as in `significantly ahead in 3, not significant in 1`."""
    counts = Counter(verdict(difference, metric) for difference in differences)
    words = {AHEAD: "significantly ahead", BEHIND: "significantly behind"}
    return ", ".join(f"{words.get(kind, kind)} in {count:,}" for kind, count in counts.most_common())


def beaten_by(order: Sequence[Score], place: int, metric: str) -> int | None:
    """Return the first place of a ranking whose score is significantly ahead of the one at `place`, if any is."""
    return next((n for n in range(place) if verdict(order[n].minus(order[place], metric), metric) == AHEAD), None)


def winner(scores: Sequence[Score], metric: str) -> Score | None:
    """Return the score that is significantly ahead of every other one, if there are others and one is."""
    order = ranked(scores, metric)
    leads = (order[0].minus(other, metric) for other in order[1:])
    return order[0] if len(order) > 1 and all(verdict(lead, metric) == AHEAD for lead in leads) else None


def marks(rivals: Sequence[Score], metric: str) -> dict[Score, str]:
    """Mark the winner as `best`. Without one, mark as `tied` the scores that none beats, unless that is all of them."""
    if best := winner(rivals, metric):
        return {best: "best"}
    order = ranked(rivals, metric)
    unbeaten = [score for place, score in enumerate(order) if beaten_by(order, place, metric) is None]
    return dict.fromkeys(unbeaten, "tied") if len(unbeaten) < len(order) else {}


def what_won(scores: Sequence[Score], digits: Digits) -> Section:
    """Return the section that names the best score of each dataset, task and world."""
    points = []
    for order in rankings(scores):
        names = labels_of(order)
        details = _winner_details(order, str(names[order[:2][-1]]), digits)
        points.append(Point(f"{place_name(order[0])}: {names[order[0]]}", list(details)))
    return Section("What won", points, notes=[intervals_note(scores)], summary=True)


def intervals_note(scores: Sequence[Score]) -> str:
    """Say which question the scores' intervals answer."""

    def source(score: Score) -> str:
        if len(score.test_images) > 1:
            return "over the repeated splits"
        if score.drawn_pairs:
            return "over test images, and over which pairs were held out"
        return "over test images of these same pairs, not over other pairs"

    sources = dict.fromkeys(source(score) for score in scores if score.headline)
    return f"Brackets are 95% intervals {'; or '.join(sources)}. {SIGNIFICANT}"


def _winner_details(order: Sequence[Score], second: str, digits: Digits) -> Iterator[str]:
    """Yield lines about the best of a ranking: its numbers, its lead over the `second`, and the verdict."""
    best, metric = order[0], order[0].headline
    estimates = {name: best.estimate(name) for name in (metric, "hm_val")}
    yield ", ".join(f"{name} {digits.estimate(found)}" for name, found in estimates.items() if found)
    leads = list(filter(None, (best.minus(other, metric) for other in order[1:])))
    if not leads:
        return
    yield f"Next is {second}, behind by {digits.estimate(leads[0])}"
    verdicts = [verdict(lead, metric) for lead in leads]
    if best.drawn_pairs and (best.drawn_pairs < LEAST_DRAWN_PAIRS or metric in best.task.extremes):
        yield (
            f"No winner can be named from {counted(best.drawn_pairs, 'unseen pair')}, drawn at random. "
            "Repeat the split, as with `seed: [0, 1, 2, 3, 4]`"
        )
    elif NOT_TESTED in verdicts:
        yield "Some outcomes are missing, or of other test images, so no winner can be named"
    elif close := verdicts.count(NOT_SIGNIFICANT):
        yield f"No winner: its lead over {close:,} of {counted(len(leads), 'other result')} is not significant"
    else:
        yield "It wins: its lead over every other result is significant"


def best_results(scores: Sequence[Score], digits: Digits, *, whole: bool) -> Section:
    """Return a ranking for each dataset, task and world. Unless `whole`, each has only its best few results."""
    orders = rankings(scores)
    most = None if whole else _ROWS.get(len(orders), _USUAL_ROWS)
    notes = dict.fromkeys(order[0].task.explanation for order in orders if order[0].task.explanation)
    if any(score.repeats for order in orders for score in order[:most]):
        notes["A row with ± has means over splits or seeds, and a standard deviation."] = None
    return Section("The best results", tables=[_ranking(order, most, digits) for order in orders], notes=list(notes))


def _ranking(order: Sequence[Score], most: int | None, digits: Digits) -> Table:
    """Return the table of the first `most` scores of a ranking, with how far each is behind the best."""
    best, headline, labels = order[0], order[0].headline, labels_of(order, without=[GROUP_LABELS])
    metrics = {name: heading for name, heading in best.task.in_brief.items() if best.values.get(name) is not None}
    metrics.setdefault(headline, headline)
    about = [best.titles["model"]] if len({score["model"] for score in order}) == 1 else []
    rows = []
    for place, score in enumerate(order[:most]):
        row: dict[str, str | Entry] = dict(zip(LABEL_HEADINGS.values(), labels[score], strict=True))
        if about and any(labels[score][1:]):
            row["model"] = ""
        for metric, heading in metrics.items():
            row[heading] = digits.entry(number_of(score, metric) | ({} if metric == headline else {"spread": None}))
        row |= {"behind": Entry(), "in splits": Entry(), "significantly behind": ""}
        lead = best.minus(score, headline)
        if place and lead:
            rival = beaten_by(order, place, headline)
            mark = "differs" if rival == 0 else ""
            row["behind"] = Entry(digits.number(lead.value), digits.interval(lead.low, lead.high), mark)
            row["significantly behind"] = f"row {rival + 1}" if rival else ""
            leads = best.leads(score, headline)
            if len(leads) > 1:
                row["in splits"] = Entry(f"{sum(each > 0 for each in leads)} of {len(leads)}")
        if best.task.has_worst_group:
            row |= {"worst group (images)": _worst_group(score), "group labels": score[GROUP_LABELS]}
        rows.append(row)
    if len(rows) < len(order):
        about.append(f"the best {len(rows)} of {len(order):,}")
    return Table.of(place_name(best), ", ".join(about), rows)


def _worst_group(score: Score) -> str:
    """Name the pair on whose test images a score is least accurate, with their number. The largest wins a tie."""
    found = set()
    for part in score.parts:
        pairs = group_accuracies(part.run, part.about, part.outcomes).filter(kind="pair")
        worst = pairs.sort("accuracy", -pl.col("count"), maintain_order=True).head(1).to_dicts()
        found.add("{attr} {obj} ({count:,})".format(**worst[0]) if worst else "-")
    return found.pop() if len(found) == 1 else "it varies"
