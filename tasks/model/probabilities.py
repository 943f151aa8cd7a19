"""Turning a method's scores into probabilities, with a calibration that is fitted on labelled images.

A class is a candidate pair or, if only objects are predicted, a candidate object. An object's class has the number of
its pair with attribute 0. A class's gap is how far its score lies below the image's best score.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import pad

from tasks.blocks import row_blocks
from tasks.methods.base import Method
from tasks.pairs import PairGrid
from tasks.scoring.ranking import pair_numbers

_NEAREST = 1024  # fitting takes this many of an image's best classes, and about as many of the others as a sample
_TEMPERATURE_RANGE = 1e6  # how far the temperature may lie from the usual gap of the second-best class, as a factor
_FIRST_TAIL, _TAIL_BOUNDS = 5.0, (0.5, 1000.0)


class Calibration(NamedTuple):
    """The rule that a class's probability is proportional to `(1 + gap / (temperature * tail)) ** -tail`.

    With a large `tail`, this is a softmax with that temperature. A small one leaves more probability to distant
    classes, as Student's t does. Without it, a few odd images would force a temperature that is too high for the rest.
    """

    temperature: float
    tail: float = _TAIL_BOUNDS[1]

    def logits(self, gaps: Tensor) -> Tensor:
        """Return the logarithms of the unnormalised probabilities."""
        return (gaps / (self.temperature * self.tail)).log1p_().mul_(-self.tail)


class Evidence(NamedTuple):
    """Labelled images as a calibration needs them.

    Attributes:
        true_gaps: `(n,)` the gap of each image's true class.
        gaps: `(n, m)` the gaps of a sample of the classes.
        counts: `(n, m)` how many classes each of those stands for.
    """

    true_gaps: Tensor
    gaps: Tensor
    counts: Tensor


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

    def probabilities(self, scores: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor, Tensor]:
        """Turn one of the `blocks` into the probabilities of the classes, of the attributes and of the objects."""
        shares = calibration.logits(gaps_of(scores)).softmax(dim=1).nan_to_num_()  # a plug-in may rule out every class
        grid = PairGrid(*self.seen.shape)
        if len(self.classes) == self.seen.numel():  # the open world, where summing along axes is several times quicker
            attrs, objs = (shares.view(-1, *grid).sum(dim=axis) for axis in (2, 1))
        else:
            parts = zip(grid, grid.split(self.classes), strict=True)
            attrs, objs = (shares.new_zeros(len(shares), size).index_add_(1, part, shares) for size, part in parts)
        return shares, attrs.clamp_max_(1), objs.clamp_max_(1)

    def evidence(self, points: Tensor, pairs: Tensor) -> list[Evidence]:
        """Return what points with these `(n,)` true `pairs` tell a calibration, if their true class competes."""
        truths = pairs if self.predicts_pairs else PairGrid(*self.seen.shape).obj_of(pairs)
        if not (competes := torch.isin(truths, self.classes)).any():
            return []
        columns = torch.searchsorted(self.classes, truths[competes])[:, None]
        blocks = ((rows, gaps_of(scores)) for rows, scores in self.blocks(points[competes]))
        return [Evidence(gaps.gather(1, columns[rows])[:, 0], *_sample(gaps)) for rows, gaps in blocks]


def gaps_of(scores: Tensor) -> Tensor:
    """Return the gaps of `(n, C)` scores. The gap of a class that a plug-in rules out is infinite."""
    return scores.amax(dim=1, keepdim=True).nan_to_num(neginf=0) - scores


def calibrate(evidence: Sequence[Evidence]) -> Calibration | None:
    """Return the calibration under which the images' true classes are most likely, or None if there is no image.

    As in Platt scaling, each label is taken to be random with the probability `1 / (n + 2)`. Otherwise images that
    are all predicted correctly would drive the temperature to 0.
    """
    if not any(part.true_gaps.isfinite().any() for part in evidence):
        return None
    width = max(part.gaps.shape[1] for part in evidence)  # in a closed world, folds differ in their classes
    true_gaps = torch.cat([part.true_gaps for part in evidence])
    gaps = torch.cat([pad(part.gaps, (0, width - part.gaps.shape[1])) for part in evidence])
    counts = torch.cat([pad(part.counts, (0, width - part.gaps.shape[1])) for part in evidence])
    usable = true_gaps.isfinite()
    true_gaps, gaps, counts = true_gaps[usable], gaps[usable].nan_to_num(posinf=0), counts[usable]
    doubt, shares = 1 / (len(gaps) + 2), counts / counts.sum(dim=1, keepdim=True)

    def loss(logarithms: list[float]) -> float:
        calibration = Calibration(*map(math.exp, logarithms))
        logits = calibration.logits(gaps)
        expected = (1 - doubt) * calibration.logits(true_gaps) + doubt * torch.linalg.vecdot(shares, logits)
        return float((torch.linalg.vecdot(counts, logits.exp()).log() - expected).mean())

    usual, reach = math.log(float(gaps[:, :2].amax(dim=1).mean()) or 1.0), math.log(_TEMPERATURE_RANGE)
    bounds = [(usual - reach, usual + reach), tuple(map(math.log, _TAIL_BOUNDS))]
    found = minimize(loss, [usual, math.log(_FIRST_TAIL)], method="L-BFGS-B", bounds=bounds, tol=1e-6)
    return Calibration(*map(math.exp, found.x))


def _sample(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's smallest gaps in order, then a sample of its others, and how many classes each stands for."""
    if gaps.shape[1] <= _NEAREST:
        return (nearest := gaps.sort(dim=1).values), nearest.isfinite().double()
    columns = torch.from_numpy(np.argpartition(gaps.numpy(), _NEAREST - 1)[:, :_NEAREST])  # quicker than `topk`
    nearest, chosen = gaps.gather(1, columns).sort(dim=1).values, _random_columns(gaps.shape[1])
    is_near = torch.zeros_like(gaps, dtype=torch.bool).scatter_(1, columns, True)
    others = gaps[:, chosen].masked_fill_(is_near[:, chosen], torch.inf)
    counts = [nearest.isfinite().double(), others.isfinite().double() * gaps.shape[1] / _NEAREST]
    return torch.cat([nearest, others], dim=1), torch.cat(counts, dim=1)


@lru_cache(maxsize=8)
def _random_columns(count: int) -> Tensor:
    """Return `_NEAREST` of `count` columns at random, because evenly spaced ones could all have the same object."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_NEAREST].clone()
