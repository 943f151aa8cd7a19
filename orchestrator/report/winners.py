"""Builds the summary that names the best results, and says whether each one's lead is significant."""

from collections.abc import Iterator, Mapping, Sequence

from orchestrator.report.document import Digits, Point, Section
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.scores import Score, leaders, unbeaten
from tasks.errors import counted


def winners(scores: Sequence[Score], digits: Digits) -> Section:
    """Return the section that names the best score of each dataset, task and world."""
    points = []
    for place, order in leaders(scores, PLACE).items():
        names = phrases(order)
        points.append(Point(f"{place_of(*place)}: {names[order[0]]}", list(_details(order, names, digits))))
    kinds = dict.fromkeys(_source_of_chance(score) for score in scores if score.headline)
    note = f"Brackets are 95% intervals {'; or '.join(kinds)}. A lead is clear if its interval excludes 0."
    return Section("What won", points, notes=[note], summary=True)


def _source_of_chance(score: Score) -> str:
    """Say which question a score's intervals answer."""
    if len(score.test_images) > 1:
        return "over the repeated splits"
    if score.drawn_pairs:
        return "over test images, and over which pairs were held out"
    return "over test images of these same pairs, not over other pairs"


def _details(order: Sequence[Score], names: Mapping[Score, str], digits: Digits) -> Iterator[str]:
    """Yield lines about the winner of a ranking: its numbers, its lead over the next, and whether the lead is clear."""
    best, metric = order[0], str(order[0].headline)
    yield ", ".join(
        f"{name} {digits.estimate(found)}" for name in (metric, "hm_val") if (found := best.metrics.get(name))
    )
    if not (leads := [lead for other in order[1:] if (lead := best.minus(other, metric))]):
        return
    if (leads[0].value, leads[0].low, leads[0].high) != (0, 0, 0):  # a tie in every draw needs no line besides the last
        yield f"Next is {names[order[1]]}, behind by {digits.estimate(leads[0])}"
    if best.has_too_few_pairs or (best.drawn_pairs and metric in best.task.extremes):
        yield (
            f"No winner can be named from {counted(best.drawn_pairs, 'unseen pair')}, drawn at random. "
            "Repeat the split, as with `seed: [0, 1, 2, 3, 4]`"
        )
    elif any(lead.low is None for lead in leads):
        yield "Some outcomes are missing, or of other test images, so no winner can be named"
    elif (close := len(unbeaten(order, metric))) > 1:
        yield f"No clear winner: {close:,} of {len(order):,} share the lead"
    else:
        yield "A clear winner"
