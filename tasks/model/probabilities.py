"""How sure a fitted model is: calibrated probabilities, and whether an image is unlike all the training images.

A class's gap is how far its score lies below the image's best score. It is infinite if a plug-in rules the class out.

An image's familiarity is its highest cosine with any prototype. A prototype is the mean direction of one training image
and of its nearest neighbours of the same pair. Prototypes cover a varied training set as its images do, and yet a
fitted file holds no single image's vector unless that image is the only one of its pair.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from tasks.matrices import row_blocks

_NEAREST = 1024  # fitting takes this many of an image's best classes, and as many of the others at even ranks
_TEMPERATURE_RANGE = 1e6  # how far the temperature may lie from the usual gap of the second-best class, as a factor
_FIRST_TAIL, _TAIL_BOUNDS = 5.0, (0.5, 1000.0)
_MOST_PROTOTYPES = 2000  # this bounds the size of a fitted file
_IMAGES_PER_PROTOTYPE = 5
_MOST_IMAGES = 4000  # how many training images set the threshold
_LOST_SHARE = 0.05  # of the images of pairs that training lacks, about so many are called unfamiliar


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


class Familiarity(NamedTuple):
    """The `(m, d)` prototypes of the seen `pairs`, and the `least` familiarity that passes.

    The `(d,)` `centre` is taken off an image's unit vector first. A new fit makes it zero: seen from the training
    images' mean, an unrelated image can lie in the direction of any pair.
    """

    centre: Tensor
    pairs: Tensor
    least: Tensor

    @classmethod
    def fit(cls, vectors: NDArray[np.float32], pairs: NDArray[np.int64]) -> Self | None:
        """Describe `(n, d)` training vectors, or return None if they are all of one pair.

        The threshold comes from comparing training images with the other pairs alone, as if their own were unseen.
        """
        order = np.random.RandomState(0).permutation(len(pairs))
        units, pair_of = normalize(torch.from_numpy(vectors[order]), dim=1), torch.from_numpy(pairs[order])
        sizes = pair_of.unique(return_counts=True)[1].tolist()
        groups = sorted(pair_of.argsort(stable=True).split(sizes), key=len, reverse=True)[:_MOST_PROTOTYPES]
        if len(groups) < 2:
            return None
        prototypes, owners = [], []
        for rows in groups:
            members = units[rows]
            cosines = members[: _MOST_PROTOTYPES // len(groups)] @ members.T
            nearest = cosines.topk(min(_IMAGES_PER_PROTOTYPE, len(rows))).indices.sort().values.unique(dim=0)
            prototypes.append(normalize(members[nearest].sum(dim=1), dim=1))
            owners.append(pair_of[rows[: len(nearest)]])
        cosines = units[:_MOST_IMAGES] @ torch.cat(prototypes).T
        best = cosines.masked_fill_(pair_of[:_MOST_IMAGES, None] == torch.cat(owners), -1).amax(dim=1)
        return cls(torch.zeros(units.shape[1]), torch.cat(prototypes).half(), best.quantile(_LOST_SHARE))

    def is_unfamiliar(self, vectors: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return whether each vector is less familiar than the threshold. Only its last `d` columns are read."""
        prototypes, found = self.pairs.float(), []
        for rows in row_blocks(len(vectors), len(prototypes), prototypes.device):
            units = normalize(torch.tensor(vectors[rows, -len(self.centre) :]), dim=1)
            found.append((normalize(units - self.centre, dim=1) @ prototypes.T).amax(dim=1) < self.least)
        return torch.cat(found).numpy()
