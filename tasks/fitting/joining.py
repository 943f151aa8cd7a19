"""Joining several of an encoder's vectors into one, so that each counts equally. This gives `features: all`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.geometry.base import unit


@dataclass(frozen=True)
class Joining:
    """The map that scales each part of a vector to length 1, centres it, and divides it by its RMS length.

    Attributes:
        widths: The width of each part. The parts lie side by side.
        mean: `(d,)` the training mean of the parts' unit vectors.
        scales: `(d,)` for each column, the RMS length of its part after centring.
    """

    widths: Sequence[int]
    mean: Tensor
    scales: Tensor

    @classmethod
    def fit(cls, vectors: Tensor, widths: Sequence[int]) -> Self:
        """Fit the map on `(n, d)` training vectors, without weights. This overwrites `vectors`."""
        for rows in blocks_of(vectors):
            vectors[rows] = _unit_parts(vectors[rows], widths)
        variances, mean = torch.var_mean(vectors, dim=0, correction=0)
        scales = [torch.full_like(part, float(part.sum().sqrt()) or 1.0) for part in variances.split(list(widths))]
        return cls(widths, mean, torch.cat(scales))

    def apply(self, vectors: Tensor) -> Tensor:
        """Return the joined `(n, d)` vectors."""
        return _unit_parts(vectors, self.widths).sub_(self.mean).div_(self.scales)


def _unit_parts(vectors: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([unit(part) for part in vectors.split(list(widths), dim=1)], dim=1)
