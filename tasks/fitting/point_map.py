"""From an encoder's stored vectors to the points that a cell works with."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name

from torch import Tensor

from tasks.fitting.whitening import Whitening
from tasks.geometry.base import Geometry
from tasks.study.geometries import GEOMETRIES


def make_geometry(name: str, curvature: float | None = None) -> Geometry:
    """The geometry of that name, with a model's curvature if it has one."""
    return resolve_name(GEOMETRIES[name].code)(*([] if curvature is None else [curvature]))


@dataclass(frozen=True)
class PointMap:
    """A geometry's `name`, and the way into it.

    Attributes:
        curvature: The model's, if the geometry is its own and has one.
        scale: The RMS length of the stored training vectors, if the geometry is not the model's own.
    """

    name: str
    curvature: float | None = None
    scale: float | None = None
    whitening: Whitening | None = None

    @cached_property
    def geometry(self) -> Geometry:
        return make_geometry(self.name, self.curvature)

    def points(self, vectors: Tensor) -> Tensor:
        """`(n, d)` float64 vectors as points. They may be overwritten."""
        geometry = self.geometry
        points = (
            geometry.from_stored(vectors) if self.scale is None else geometry.from_foreign(vectors, scale=self.scale)
        )
        return self.whitening.apply_(points) if self.whitening else points
