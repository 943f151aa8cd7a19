"""Turning a method's scores into probabilities: a softmax over the candidates, with a fitted temperature.

A class is a candidate pair or, if only objects are predicted, a candidate object. An object's class has the number of
its pair with attribute 0.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.optimize import brentq
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.methods.base import Method
from tasks.scoring.ranking import pair_numbers

_WIDEST_FACTOR = 1e6  # how far the temperature may lie from the spread of the scores, in either direction


@dataclass(frozen=True)
class ClassScores:
    """A fitted method's scores of all its classes.

    Attributes:
        method: The fitted method.
        predicts_pairs: Whether the classes are pairs, rather than objects.
        candidates: `(A, O)` whether a pair competes.
        seen: `(A, O)` whether a pair had a training image.
        bias: What is added to the score of each unseen pair.
    """

    method: Method
    predicts_pairs: bool
    candidates: Tensor
    seen: Tensor
    bias: float

    @cached_property
    def classes(self) -> Tensor:
        """The `(C,)` numbers of the classes, in ascending order."""
        return pair_numbers(self.candidates if self.predicts_pairs else self.candidates.any(dim=0)[None])

    def blocks(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield consecutive slices of the points, each with its `(images, C)` float64 scores."""
        if not self.predicts_pairs:
            yield slice(0, len(points)), self.method.object_scores(points)[:, self.classes].double()
            return
        scores_of = self.method.scorer(points).blocks(self.candidates)
        offsets = self.bias * (~self.seen.flatten()[self.classes]).double()
        for rows in row_blocks(len(points), len(self.classes), points.device):
            yield rows, scores_of(rows).flatten(1).double() + offsets

    def fit_temperature(self, points: Tensor, pairs: Tensor) -> float | None:
        """Return the temperature under which the points' `(n,)` true `pairs` are most likely.

        As in Platt scaling, each label is taken to be random with the probability `1 / (n + 2)`. Otherwise images that
        are all predicted correctly would drive the temperature to 0. An image whose true class does not compete is left
        out, and the result is None if that leaves no image.
        """
        truths = pairs if self.predicts_pairs else pairs % self.seen.shape[1]
        if not (usable := torch.isin(truths, self.classes)).any():
            return None
        points, columns = points[usable], torch.searchsorted(self.classes, truths[usable])
        doubt, target, spread = 1 / (len(points) + 2), 0.0, 0.0
        for rows, scores in self._finite_blocks(points):
            means, true_scores = scores.mean(dim=1), scores.gather(1, columns[rows, None])[:, 0]
            target += float(((1 - doubt) * true_scores + doubt * means).sum())
            spread -= float(means.sum()) / len(points)

        def slope(log_temperature: float) -> float:
            """Return the scores that the softmax expects, minus the labels' scores. This is 0 at the best fit."""
            temperature, blocks = math.exp(log_temperature), self._finite_blocks(points)
            return sum(float(((scores / temperature).softmax(dim=1) * scores).sum()) for _, scores in blocks) - target

        coldest, hottest = (math.log(spread or 1.0) + sign * math.log(_WIDEST_FACTOR) for sign in (-1, 1))
        if slope(hottest) >= 0:  # the scores are no better than chance
            return math.exp(hottest)
        return math.exp(coldest if slope(coldest) <= 0 else brentq(slope, coldest, hottest, xtol=1e-3))

    def _finite_blocks(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield `blocks` with each image's best score at 0. A class that a plug-in rules out gets the lowest score."""
        for rows, scores in self.blocks(points):
            lowest = scores.nan_to_num(neginf=math.inf).amin(dim=1, keepdim=True)
            scores = torch.maximum(scores, lowest).nan_to_num(posinf=0)
            yield rows, scores - scores.amax(dim=1, keepdim=True)
