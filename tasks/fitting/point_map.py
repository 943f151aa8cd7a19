"""Mapping an encoder's stored vectors to points in a cell's geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.fitting.whitening import Whitening
from tasks.geometry.base import Geometry, unit
from tasks.study.geometries import GEOMETRIES


def make_geometry(name: str, curvature: float | None = None) -> Geometry:
    """Return the geometry called `name`, with the given curvature if there is one."""
    geometry_class = resolve_name(GEOMETRIES[name].code)
    return geometry_class() if curvature is None else geometry_class(curvature)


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


@dataclass(frozen=True)
class PointMap:
    """The map from stored vectors to points of a geometry, including any whitening.

    Attributes:
        name: The name of the geometry.
        curvature: The model's curvature, if the geometry is the model's own and has a curvature.
        scale: The RMS length of the stored training vectors, if the geometry is not the model's own.
        whitening: The whitening to apply to the points, if any.
        joining: For `features: all`, the map that first joins the layers and the output.
    """

    name: str
    curvature: float | None = None
    scale: float | None = None
    whitening: Whitening | None = None
    joining: Joining | None = None

    @cached_property
    def geometry(self) -> Geometry:
        return make_geometry(self.name, self.curvature)

    def points(self, vectors: Tensor) -> Tensor:
        """Return the points for `(n, d)` float64 vectors. This may overwrite `vectors`."""
        geometry, vectors = self.geometry, self.joining.apply(vectors) if self.joining else vectors
        points = (
            geometry.from_stored(vectors) if self.scale is None else geometry.from_foreign(vectors, scale=self.scale)
        )
        return self.whitening.apply_(points) if self.whitening else points

    def queries(self, vectors: Tensor) -> Tensor:
        """Return the points for `(n, d)` float64 vectors in the form whose dot product with a key is a similarity."""
        return self.geometry.as_query(self.points(vectors))
