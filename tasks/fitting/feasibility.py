"""Feasibility: how plausible an unseen pair is, judged by how much it resembles the seen pairs."""

import torch
from torch import Tensor

from tasks.fitting.primitives import Primitives
from tasks.geometry.base import unit


def feasibility(primitives: Primitives, seen: Tensor) -> Tensor:
    """Return the `(A, O)` feasibility of every pair, from -1 to 1. It is meaningful only for unseen pairs.

    The feasibility of `(a, o)` is the mean of two cosines between tangent primitives: the highest between `o` and any
    object seen with `a`, and the highest between `a` and any attribute seen with `o`. If there is no such object or
    attribute, that cosine is -1.

    Args:
        primitives: The fitted primitives.
        seen: `(A, O)` whether each pair has a training image.
    """
    attrs, objs = unit(primitives.coordinates("attr")), unit(primitives.coordinates("obj"))
    mean = (_nearest(objs @ objs.T, seen) + _nearest(attrs @ attrs.T, seen.T).T) / 2
    return mean.round(decimals=10)  # two pairs often share both cosines, and must tie despite rounding error


def _nearest(cosines: Tensor, seen: Tensor) -> Tensor:
    """Return the `(R, C)` highest cosine between each concept and the concepts that each row of `seen` marks.

    `cosines` is `(C, C)` and `seen` is `(R, C)`. A row that marks no concept gets -1.
    """
    none = cosines.new_full((len(cosines),), -1)
    return torch.stack([cosines[partners].amax(dim=0) if partners.any() else none for partners in seen])
