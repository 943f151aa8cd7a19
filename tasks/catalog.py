"""The geometries, weightings, methods and tasks, by the names that a sweep file uses.

Entries point at their code as `module:name`, so that planning needs no torch.
"""

from dataclasses import dataclass
from typing import Literal

Concept = Literal["attr", "obj"]
PromptKind = Literal["pair", "attr", "obj"]

# Raise this with any change that alters a number: it is part of every cached result's key.
FORMULA_VERSION = 1
# Raise this with any change that alters an embedding: it is part of every cached vector's key.
EMBEDDING_VERSION = 1

DEFAULT_TEMPERATURE = 0.09


@dataclass(frozen=True)
class GeometryEntry:
    """A `tasks.geometry.base.Geometry`, and its defaults for whitening."""

    code: str
    shrinkage: float
    strength: float


@dataclass(frozen=True)
class WeightingEntry:
    """A function of `tasks.fitting.weights`. One that is `aligned` takes pair prompts and a temperature."""

    code: str
    aligned: bool = False


@dataclass(frozen=True)
class MethodEntry:
    """A function of `tasks.methods`.

    Attributes:
        code: Where the function is.
        additive: It scores concepts, and a pair gets the sum of its two. Only such a method has an object term.
        zero_shot: It reads prompts and fits nothing.
    """

    code: str
    additive: bool
    zero_shot: bool = False


GEOMETRIES = {
    "euclidean": GeometryEntry("tasks.geometry.euclidean:Euclidean", shrinkage=0.0, strength=1.0),
    "spherical": GeometryEntry("tasks.geometry.spherical:Spherical", shrinkage=0.1, strength=0.5),
    "hyperbolic": GeometryEntry("tasks.geometry.hyperbolic:Hyperbolic", shrinkage=0.1, strength=1.0),
}

WEIGHTINGS = {
    "alignment": WeightingEntry("tasks.fitting.weights:alignment", aligned=True),
    "uniform": WeightingEntry("tasks.fitting.weights:uniform"),
    "sample": WeightingEntry("tasks.fitting.weights:sample"),
}

METHODS = {
    "zs_pair": MethodEntry("tasks.methods.zero_shot:pair_scores", additive=False, zero_shot=True),
    "zs_prim": MethodEntry("tasks.methods.zero_shot:concept_scores", additive=True, zero_shot=True),
    "gde_pair": MethodEntry("tasks.methods.tangent:pair_scores", additive=False),
    "gde_prim": MethodEntry("tasks.methods.tangent:concept_scores", additive=True),
    "int_prim": MethodEntry("tasks.methods.intrinsic:concept_scores", additive=True),
}

TASKS = {
    "czsl": "tasks.cells.evaluate:czsl",
    "robustness": "tasks.cells.evaluate:robustness",
    "analysis": "tasks.cells.evaluate:analysis",
}

# What tuning maximises on the validation split.
CRITERIA = {"czsl": "auc_exact", "robustness": "worst_group_acc"}
TUNABLE = ("temperature", "shrinkage", "strength")

WHITENINGS = ("none", "paper")
BASE_POINTS = ("weighted", "unweighted")
WORLDS = ("open", "closed")


def usual_numbers(geometry: str) -> dict[str, float]:
    """The default of each of `TUNABLE`."""
    entry = GEOMETRIES[geometry]
    return {"temperature": DEFAULT_TEMPERATURE, "shrinkage": entry.shrinkage, "strength": entry.strength}
