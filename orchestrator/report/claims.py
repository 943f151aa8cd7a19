"""Tests the paper's claims against a run's scores, as far as the run bears on them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from orchestrator.report.document import SIGNIFICANT, Point, Section
from orchestrator.report.paper import is_beyond
from orchestrator.report.verdicts import tally
from orchestrator.runs.scores import Estimate, Score, distinct, grouped
from tasks.errors import counted
from tasks.study.axes import AXES

# The metrics by which claims are judged, for each task.
_METRICS = {"czsl": ("hm", "hm_exact"), "robustness": ("worst_group_acc",)}
# The settings on which two compared scores must agree, unless a contrast says otherwise.
_SAME = ("model", "dataset", "task", "world", "method", "tuned", "prompts", *AXES)
# The settings in which a fitted score may differ from the zero-shot score that it is compared with.
_FITTING = ("weighting", "base_point", "temperature", "tuned", "prompts", "source", "features")


class Contrast(NamedTuple):
    """A prediction that one value of a setting scores higher than another, all else being equal.

    Attributes:
        setting: The axis that is varied, or `method`.
        ahead: The value that should win.
        behind: The value that should lose.
        name: A format string that tells this contrast from the claim's others. It is filled in with the settings
            of the score that should win, and the method `behind`. Each name's comparisons are counted separately.
        free: Other settings in which the two scores may differ.
        applies: Tells whether a score takes part in the comparison.
    """

    setting: str
    ahead: str
    behind: str
    name: str = "{method} over {behind}"
    free: Sequence[str] = ()
    applies: Callable[[Score], bool] = lambda score: score["task"] == "czsl"

    def pairs(self, scores: Sequence[Score]) -> Iterator[tuple[Score, Score]]:
        """Yield each two scores that can be compared, with the one that should win first."""
        same = [name for name in _SAME if name not in (self.setting, *self.free)]
        for group in grouped(filter(self.applies, scores), same).values():
            sides = grouped(group, [self.setting])
            yield from product(sides.get((self.ahead,), ()), sides.get((self.behind,), ()))


def _is_dinov2(score: Score) -> bool:
    return score["task"] == "czsl" and "dinov2" in f"{score['model']} {score.entry('model').get('name')}".lower()


# Each claim, with the contrasts that test it.
CLAIMS = {
    "Primitives beat pairs": [
        Contrast("method", "zs_prim", "zs_pair"),
        Contrast("method", "gde_prim", "gde_pair"),
        Contrast("method", "int_prim", "gde_pair"),
    ],
    "Whitening helps a dataset of low variance, which in the paper is UT-Zappos": [
        Contrast("whitening", "paper", "none", "on {dataset}", ("shrinkage", "strength", "tuned"))
    ],
    "Object primitives raise worst-group accuracy": [
        Contrast("method", method, "zs_prim", free=_FITTING, applies=lambda score: score["task"] == "robustness")
        for method in ("gde_prim", "int_prim")
    ],
    "Intrinsic primitives beat tangent ones in hyperbolic space": [
        Contrast(
            "method", "int_prim", "gde_prim", "{base_point} base point", (), lambda s: s["geometry"] == "hyperbolic"
        )
    ],
    "Euclidean beats spherical for DINOv2": [
        Contrast("geometry", "euclidean", "spherical", "", ("shrinkage", "strength"), _is_dinov2)
    ],
    "Weighted primitives beat uniform ones": [
        Contrast("weighting", "alignment", "uniform", "", ("temperature", "tuned", "prompts"))
    ],
}


def claims(scores: Sequence[Score]) -> Section:
    """Return the section that says how often each claim holds. A claim that the scores cannot test is left out."""
    done = [score for score in distinct(scores) if score.values and score["task"] in _METRICS and not is_beyond(score)]
    points = [
        Point(statement, lines)
        for statement, contrasts in CLAIMS.items()
        if (lines := [line for contrast in contrasts for line in _verdicts(contrast, done)])
    ]
    note = f"{SIGNIFICANT} Nothing corrects for the number of cells."
    return Section("The paper's claims", points, notes=[note], summary=True)


def _verdicts(contrast: Contrast, scores: Sequence[Score]) -> Iterator[str]:
    """Yield a line for each name and metric of a contrast: how often it holds, and how often significantly."""
    leads: dict[tuple[str, str], list[Estimate]] = {}
    for ahead, behind in contrast.pairs(scores):
        name = contrast.name.format(behind=behind.titles["method"], **ahead.about | ahead.titles)
        for metric in _METRICS[ahead["task"]]:
            if lead := ahead.minus(behind, metric):
                leads.setdefault((f"{name}, " if name else "", metric), []).append(lead)
    for (name, metric), found in leads.items():
        holds = sum(lead.value > 0 for lead in found)
        yield f"{name}by {metric}: holds in {holds:,} of {counted(len(found), 'cell')}; {tally(found, metric)}"
