"""The training points as the baselines see them: centred on their mean, and scaled to an RMS length of 1."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.datasets.labels import Concept
from tasks.fitting.primitives import Primitives
from tasks.matrices import multiply


@dataclass
class Features:
    """The standardised points of `primitives`, and the weighted moments that linear models are fitted from.

    Attributes:
        primitives: The training points, with their pairs and weights.
        searches: Where the `knn` fits of one cell keep the neighbours that they all need.
    """

    primitives: Primitives
    searches: dict[str, Any] = field(default_factory=dict)
    _designs: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False, repr=False)
    _moments: dict[Concept, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def mean(self) -> Tensor:
        """The `(d,)` plain mean of the points."""
        return self.primitives.points.mean(dim=0)

    @cached_property
    def scale(self) -> float:
        """The RMS length of the centred points, or 1 if they are all equal."""
        points = self.primitives.points
        squares = sum(float((points[rows] - self.mean).square().sum()) for rows in blocks_of(points))
        return (squares / len(points)) ** 0.5 or 1.0

    @cached_property
    def shares(self) -> Tensor:
        """The `(n,)` weights of the points, scaled to add up to 1."""
        return self.primitives.weights / self.primitives.weights.sum()

    @cached_property
    def centre(self) -> Tensor:
        """The `(d,)` weighted mean of the points. A model with an intercept is simplest to fit around it."""
        return self.shares @ self.primitives.points

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The `(d,)` eigenvalues of the features' weighted covariance, and its `(d, d)` eigenvectors as columns."""
        covariance = self.centre.new_zeros(len(self.centre), len(self.centre))
        for rows in blocks_of(self.primitives.points):
            weighted = self.centred(rows).mul_(self.shares[rows, None].sqrt())
            covariance += multiply(weighted.T, weighted)
        variances, axes = torch.linalg.eigh(covariance)
        return variances.clamp_min(0), axes

    @cached_property
    def directions(self) -> Tensor:
        """The `(n, d)` float32 unit vectors from the plain mean to the points."""
        return directions_from(self.mean, self.primitives.points)

    def design(self, dtype: torch.dtype) -> Tensor:
        """Return `(n, d + 1)` each point's features along the axes of `spectrum`, followed by a 1 for an intercept."""
        if dtype not in self._designs:
            points, axes = self.primitives.points, self.spectrum[1].to(dtype)
            design = points.new_ones(len(points), len(axes) + 1, dtype=dtype)
            for rows in blocks_of(points):
                design[rows, :-1] = multiply(self.centred(rows).to(dtype), axes)
            self._designs[dtype] = design
        return self._designs[dtype]

    def centred(self, rows: slice) -> Tensor:
        """Return the features of some points, measured from `centre`."""
        return (self.primitives.points[rows] - self.centre).div_(self.scale)

    def labels(self, kind: Concept) -> Tensor:
        """Return the `(n,)` number of each point's attribute or object."""
        return self.primitives.concepts(kind, self.primitives.pairs)

    def class_moments(self, kind: Concept) -> tuple[Tensor, Tensor]:
        """Return each concept's `(concepts,)` share of the weight, and its `(concepts, d)` weighted sum of features."""
        if kind not in self._moments:
            labels, count = self.labels(kind), len(self.primitives.present(kind))
            sums = self.centre.new_zeros(count, len(self.centre))
            for rows in blocks_of(self.primitives.points):
                sums.index_add_(0, labels[rows], self.centred(rows).mul_(self.shares[rows, None]))
            self._moments[kind] = torch.bincount(labels, self.shares, minlength=count), sums
        return self._moments[kind]


def directions_from(origin: Tensor, points: Tensor) -> Tensor:
    """Return the `(n, d)` float32 unit vectors from `origin` to `points`. A point at the origin gets zeros."""
    found = torch.empty_like(points, dtype=torch.float32)
    for rows in blocks_of(points):
        found[rows] = torch.nn.functional.normalize(points[rows] - origin, dim=1, eps=1e-300)
    return found
