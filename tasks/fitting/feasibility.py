"""Feasibility: how plausible an unseen pair is, judged by how much it resembles the seen pairs."""

from torch import Tensor

from tasks.fitting.primitives import Primitives
from tasks.geometry.base import unit
from tasks.matrices import marked_maxima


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
    mean = (marked_maxima(objs @ objs.T, seen, empty=-1) + marked_maxima(attrs @ attrs.T, seen.T, empty=-1).T) / 2
    return mean.round(decimals=10)  # two pairs often share both cosines, and must tie despite rounding error
