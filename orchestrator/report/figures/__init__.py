"""Draws the figures of a run. Each kind of figure has a module, whose `draw` takes the run and the scores to show."""

from collections.abc import Sequence
from itertools import chain

from orchestrator.report.figures import curves, depth, few_shot, heat_map, radii, samples, tuning, variance
from orchestrator.report.figures.drawing import Drawing, styled
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, first_splits

_KINDS = (curves, heat_map, few_shot, depth, tuning, variance, radii, samples)
_OF_MEANS = (few_shot, depth, variance)  # with repeated splits, the other kinds show the first split


def draw_all(run: Run, scores: Sequence[Score], width: float | None = None) -> list[Drawing]:
    """Draw every figure for which the run has the data. See `styled` for the `width`."""
    done = [score for score in scores if score.metrics]
    with styled(width):
        drawn = (kind.draw(run, done if kind in _OF_MEANS else first_splits(done)) for kind in _KINDS)
        return list(chain.from_iterable(drawn))
