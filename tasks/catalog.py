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
    """A function of `tasks.fitting.sample_weights`. One that is `aligned` takes pair prompts and a temperature."""

    code: str
    aligned: bool = False


@dataclass(frozen=True)
class MethodEntry:
    """A `tasks.methods.base.Method`.

    Attributes:
        code: Where the class is.
        object_term: It scores objects by themselves, as `robustness` needs.
        zero_shot: It reads prompts and fits nothing: those of concepts if it has an object term, or else of pairs.
        usual: It is one of the paper's, which run unless others are named.
    """

    code: str
    object_term: bool
    zero_shot: bool = False
    usual: bool = True


GEOMETRIES = {
    "euclidean": GeometryEntry("tasks.geometry.euclidean:Euclidean", shrinkage=0.0, strength=1.0),
    "spherical": GeometryEntry("tasks.geometry.spherical:Spherical", shrinkage=0.1, strength=0.5),
    "hyperbolic": GeometryEntry("tasks.geometry.hyperbolic:Hyperbolic", shrinkage=0.1, strength=1.0),
}

WEIGHTINGS = {
    "alignment": WeightingEntry("tasks.fitting.sample_weights:alignment", aligned=True),
    "uniform": WeightingEntry("tasks.fitting.sample_weights:uniform"),
    "sample": WeightingEntry("tasks.fitting.sample_weights:sample"),
}

METHODS = {
    "zs_pair": MethodEntry("tasks.methods.zero_shot:PairPrompts", object_term=False, zero_shot=True),
    "zs_prim": MethodEntry("tasks.methods.zero_shot:ConceptPrompts", object_term=True, zero_shot=True),
    "gde_pair": MethodEntry("tasks.methods.tangent:TangentPairs", object_term=False),
    "gde_prim": MethodEntry("tasks.methods.tangent:TangentConcepts", object_term=True),
    "int_prim": MethodEntry("tasks.methods.intrinsic:IntrinsicConcepts", object_term=True),
    "gls_pair": MethodEntry("tasks.methods.least_squares:LeastSquares", object_term=True, usual=False),
}
_OWN_METHOD = MethodEntry("tasks.methods.own:OwnMethod", object_term=True, usual=False)

TASKS = ("czsl", "robustness", "analysis")

# What tuning maximises on the validation split.
CRITERIA = {"czsl": "auc_exact", "robustness": "worst_group_acc"}
TUNABLE = ("temperature", "shrinkage", "strength")

WHITENINGS = ("none", "paper")
# `authors` is `unweighted`, with the weighted mean tangent vector added to each composed pair.
BASE_POINTS = ("weighted", "unweighted", "authors")
WORLDS = ("open", "closed")
FEASIBILITIES = ("none", "primitives")
SOURCES = ("images", "texts")


def method_entry(name: str) -> MethodEntry:
    """That of a method of the table, or of a user's `module:Class`."""
    return METHODS.get(name, _OWN_METHOD)


def is_aligned(weighting: str | None) -> bool:
    """Whether a weighting's weights come from prompts."""
    return weighting in WEIGHTINGS and WEIGHTINGS[weighting].aligned


def usual_numbers(geometry: str) -> dict[str, float]:
    """The default of each of `TUNABLE`."""
    entry = GEOMETRIES[geometry]
    return {"temperature": DEFAULT_TEMPERATURE, "shrinkage": entry.shrinkage, "strength": entry.strength}
