"""Mapping an encoder's vectors to points of a cell's geometry, with any whitening. Cells can share the points."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import Labels, Split
from tasks.embeddings import Embeddings
from tasks.errors import NumericalError
from tasks.geometry.base import Geometry, unit
from tasks.geometry.mean import TOLERANCE, frechet_mean
from tasks.matrices import blocks_of, multiply, row_blocks
from tasks.study.choices import ALL, GEOMETRIES, parts_read
from tasks.study.settings import Settings

# The lower bound on eigenvalues, as a fraction of their average. It keeps directions without variance from blowing up.
EIGENVALUE_FLOOR = 1e-4
Parts = Sequence[NDArray[np.float32]]  # arrays that each have a row for the same images or prompts
# A function of a block of float64 vectors, and of that block's slice of all the rows that are being mapped.
BlockFunction = Callable[[Tensor, slice], Tensor]

T = TypeVar("T")


class unlocked_property(cached_property[T]):
    """A `cached_property` that two threads can compute at once. In Python 3.11, all instances share one lock."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


@dataclass(frozen=True)
class Whitening:
    """The map `x -> Exp(matrix Log_mean(x))`, with a symmetric matrix."""

    geometry: Geometry
    mean: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, geometry: Geometry, points: Tensor, *, shrinkage: float, strength: float) -> Self:
        """Fit the whitening on `(n, d)` training points, without weights.

        Args:
            geometry: The space of the points.
            points: The training points.
            shrinkage: The fraction by which each eigenvalue of the covariance moves towards the average eigenvalue.
            strength: How fully to whiten. The matrix is the shrunk covariance to the power `-strength / 2`.

        Raises:
            NumericalError: If all the points are equal.
        """
        mean = frechet_mean(geometry, points)
        width = geometry.coordinates(mean, mean).shape[-1]
        covariance = points.new_zeros(width, width)
        for rows in blocks_of(points):
            tangents = geometry.log_coordinates(mean, points[rows])
            covariance += multiply(tangents.T, tangents)
        covariance /= max(len(points) - 1, 1)
        total = float(covariance.trace())
        if total**0.5 <= float(geometry.rounding(mean)) + (TOLERANCE if geometry.curved else 0):
            raise NumericalError("whitening needs at least two training images with different embeddings")

        average = total / geometry.dimension(mean)
        variances, axes = torch.linalg.eigh(covariance)
        shrunk = ((1 - shrinkage) * variances + shrinkage * average).clamp_min(EIGENVALUE_FLOOR * average)
        gains = shrunk ** (-strength / 2)
        if geometry.curved:
            gains *= (total / (gains**2 @ variances)).sqrt()  # keeps the training RMS length
        return cls(geometry, mean, (axes * gains) @ axes.T)

    def apply_(self, points: Tensor) -> Tensor:
        """Whiten `(n, d)` points in place, and return them."""
        geometry = self.geometry
        for rows in blocks_of(points):
            tangents = multiply(geometry.log_coordinates(self.mean, points[rows]), self.matrix)
            tangents *= (geometry.longest_tangent / tangents.norm(dim=-1, keepdim=True)).clamp_max(1)
            points[rows] = geometry.exp_whitened(self.mean, tangents)
        return points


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
        from_vectors = geometry.from_stored if self.scale is None else partial(geometry.from_foreign, scale=self.scale)
        points = from_vectors(vectors)
        return self.whitening.apply_(points) if self.whitening else points

    def queries(self, vectors: Tensor) -> Tensor:
        """Return the points for `(n, d)` float64 vectors in the form whose dot product with a key is a similarity."""
        return self.geometry.as_query(self.points(vectors))


class CellPoints:
    """The points of each split, whitened if the settings ask for that. Each is computed once, when it is asked for.

    Attributes:
        settings: Those of the cell's settings that determine the points.
        labels: The dataset's labels, without the training images that the settings leave out.
        geometry: The space of the points.
        native_map: The map from the output's vectors to points of the model's own geometry.
        device: The device that holds the tensors.
    """

    def __init__(
        self, settings: Settings, embeddings: Embeddings, device: torch.device, labels: Labels | None = None
    ) -> None:
        self.settings, self.device, self._embeddings = (settings := settings.of_points()), device, embeddings
        self.labels = labels or settings.select_images(embeddings.labels)
        self.native_map, self._output = PointMap(embeddings.geometry, embeddings.curvature), embeddings.vectors
        self._parts = [embeddings.part(name) for name in parts_read(settings["features"], embeddings.layers)]
        self._unwhitened = self.native_map
        if settings["features"] == ALL:
            vectors = self._map_features("train", lambda vectors, _: vectors)
            joining = Joining.fit(vectors, [part.shape[1] for part in self._parts])
            self._unwhitened = PointMap(settings["geometry"], joining=joining)
        elif settings["features"] or settings["geometry"] != embeddings.geometry:  # a layer is in no model's geometry
            squares = self._map_features("train", lambda vectors, _: torch.linalg.vector_norm(vectors, dim=1) ** 2)
            self._unwhitened = PointMap(settings["geometry"], scale=float(squares.mean().sqrt()))
        self.geometry = self._unwhitened.geometry
        self._points: dict[Split, Tensor] = {}

    def relabelled(self, labels: Labels) -> "CellPoints":
        """Return the points of the same images under another split, on whose training images all is fitted anew."""
        return CellPoints(self.settings, self._embeddings, self.device, labels)

    @unlocked_property
    def point_map(self) -> PointMap:
        """The map from an image's stored vector to its point. The first access fits the whitening, if any."""
        if self.settings["whitening"] == "none":
            return self._unwhitened
        shrinkage, strength = self.settings["shrinkage"], self.settings["strength"]
        points = self._map_features("train", lambda vectors, _: self._unwhitened.points(vectors))
        whitening = Whitening.fit(self.geometry, points, shrinkage=shrinkage, strength=strength)
        self._points["train"] = whitening.apply_(points)
        return replace(self._unwhitened, whitening=whitening)

    def of_split(self, split: Split) -> Tensor:
        """Return a split's images as `(n, d)` points. The caller must not change them."""
        point_map = self.point_map
        if split not in self._points:
            self._points[split] = self._map_features(split, lambda vectors, _: point_map.points(vectors))
        return self._points[split]

    def map_output(self, split: Split, function: BlockFunction) -> Tensor:
        """Apply `function` to the vectors that the model's output gives a split's images."""
        return map_rows([self._output], self.labels.rows(split), function, self.device)

    def _map_features(self, split: Split, function: BlockFunction) -> Tensor:
        return map_rows(self._parts, self.labels.rows(split), function, self.device)


def map_rows(parts: Parts, chosen: NDArray[np.int64], function: BlockFunction, device: torch.device) -> Tensor:
    """Apply `function` to the `chosen` rows of the `parts` side by side, and return the results as one tensor.

    The rows are converted to float64 one block at a time, so they are never all copied at once.
    """
    result: Tensor | None = None
    for rows in row_blocks(len(chosen), sum(part.shape[1] for part in parts), device):
        first, *others = (part[chosen[rows]] for part in parts)
        vectors = np.hstack([first, *others]) if others else first
        block = function(torch.from_numpy(vectors).to(device, torch.float64), rows)
        if result is None:
            result = block.new_empty(len(chosen), *block.shape[1:])
        result[rows] = block
    assert result is not None, "the split has no images"
    return result
