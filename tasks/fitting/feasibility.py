"""How plausible an unseen pair is, from the primitives of the concepts that its two are seen with."""

import torch
from torch import Tensor

from tasks.fitting.primitives import Primitives
from tasks.geometry.base import unit


def feasibility(primitives: Primitives, seen: Tensor) -> Tensor:
    """`(A, O)` from -1 to 1, given which pairs are `seen`. It is meant for the others.

    It is the mean of the highest cosine between the pair's object and one that is seen with its attribute, and the same
    the other way round. Where there is none, -1 stands in.
    """
    attrs, objs = unit(primitives.coordinates("attr")), unit(primitives.coordinates("obj"))
    mean = (_nearest(objs @ objs.T, seen) + _nearest(attrs @ attrs.T, seen.T).T) / 2
    return mean.round(decimals=10)  # two pairs often share both cosines, and rounding error must not part them


def _nearest(cosines: Tensor, seen: Tensor) -> Tensor:
    """For each row of `seen` and each concept, its highest cosine to one of the row's."""
    none = cosines.new_full((len(cosines),), -1)
    return torch.stack([cosines[partners].amax(dim=0) if partners.any() else none for partners in seen])
