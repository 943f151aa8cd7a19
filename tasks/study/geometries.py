"""The table of geometries: the spaces in which a cell can treat embeddings as points."""

from dataclasses import dataclass

NATIVE = "native"  # in a sweep file, this stands for each model's own geometry


@dataclass(frozen=True)
class GeometryEntry:
    """Where a subclass of `tasks.geometry.base.Geometry` is, and the paper's settings for whitening in that space."""

    code: str
    shrinkage: float
    strength: float


GEOMETRIES = {
    "euclidean": GeometryEntry("tasks.geometry.euclidean:Euclidean", shrinkage=0.0, strength=1.0),
    "spherical": GeometryEntry("tasks.geometry.spherical:Spherical", shrinkage=0.1, strength=0.5),
    "hyperbolic": GeometryEntry("tasks.geometry.hyperbolic:Hyperbolic", shrinkage=0.1, strength=1.0),
}
