"""Turning a method's scores into probabilities, with a calibration that is fitted on labelled images.

A class's gap is how far its score lies below the image's best score. It is infinite if a plug-in rules the class out.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.linalg import vecdot

_NEAREST = 1024  # fitting takes this many of an image's best classes, and as many of the others at even ranks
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


def gaps_of(scores: Tensor) -> Tensor:
    """Return the gaps of `(n, C)` scores."""
    return scores.amax(dim=1, keepdim=True).nan_to_num(neginf=0) - scores


class Evidence(NamedTuple):
    """Labelled images as a calibration needs them.

    Attributes:
        true_gaps: `(n,)` the gap of each image's true class.
        gaps: `(n, m)` the gaps of a sample of the classes, in rising order.
        counts: `(n, m)` how many classes each of those stands for.
    """

    true_gaps: Tensor
    gaps: Tensor
    counts: Tensor


def evidence_of(blocks: Iterable[tuple[slice, Tensor]], classes: Tensor, truths: Tensor) -> Evidence:
    """Reduce blocks of scores of the `(C,)` classes. Images are left out if their true class does not compete."""
    near = min(len(classes), _NEAREST)
    edges = np.union1d(np.arange(near), np.linspace(near, len(classes), _NEAREST, dtype=int))
    true_gaps, gaps = torch.empty(len(truths)).double(), torch.empty(len(truths), len(edges) - 1).double()
    for rows, scores in blocks:
        block = gaps_of(scores)
        true_gaps[rows] = block.masked_fill(truths[rows, None] != classes, torch.inf).amin(dim=1)
        gaps[rows] = torch.from_numpy(np.sort(block.numpy())[:, (edges[:-1] + edges[1:]) // 2])
    usable = true_gaps.isfinite()
    counts = gaps[usable].isfinite().double() * torch.from_numpy(np.diff(edges))
    return Evidence(true_gaps[usable], gaps[usable].nan_to_num(posinf=0), counts)


def calibrate(evidence: Sequence[Evidence]) -> Calibration | None:
    """Return the calibration under which the images' true classes are most likely, or None if there is no image.

    As in Platt scaling, each label is taken to be random with the probability `1 / (n + 2)`. Otherwise images that
    are all predicted correctly would drive the temperature to 0.
    """
    images = sum(len(part.true_gaps) for part in evidence)
    if not images:
        return None
    doubt = 1 / (images + 2)

    def loss(logarithms: list[float]) -> float:
        calibration, total = Calibration(*map(math.exp, logarithms)), 0.0
        for true_gaps, gaps, counts in evidence:
            logits = calibration.logits(gaps)
            expected = (1 - doubt) * calibration.logits(true_gaps) + doubt * vecdot(counts, logits) / counts.sum(dim=1)
            total += float((vecdot(counts, logits.exp()).log() - expected).sum())
        return total / images

    second_best = torch.cat([part.gaps[:, :2].amax(dim=1) for part in evidence])
    usual, reach = math.log(float(second_best.mean()) or 1.0), math.log(_TEMPERATURE_RANGE)
    bounds = [(usual - reach, usual + reach), tuple(map(math.log, _TAIL_BOUNDS))]
    found = minimize(loss, [usual, math.log(_FIRST_TAIL)], method="L-BFGS-B", bounds=bounds, tol=1e-6)
    return Calibration(*map(math.exp, found.x))
