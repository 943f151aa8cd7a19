"""The table of geometries: the spaces in which a cell can treat embeddings as points."""

from dataclasses import dataclass

NATIVE = "native"  # in a sweep file, this stands for each model's own geometry


@dataclass(frozen=True)
class GeometryEntry:
    """Where a subclass of `tasks.geometry.base.Geometry` is, and the paper's strength of whitening in that space."""

    code: str
    strength: float


GEOMETRIES = {
    "euclidean": GeometryEntry("tasks.geometry.euclidean:Euclidean", strength=1.0),
    "spherical": GeometryEntry("tasks.geometry.spherical:Spherical", strength=0.5),
    "hyperbolic": GeometryEntry("tasks.geometry.hyperbolic:Hyperbolic", strength=1.0),
}
