"""The values of the axes `geometry`, `weighting` and `features`, the last of which says which vectors are fitted on.

`output` is the embedding that the encoder ends with. `layer_N` is taken from its block `N`, where the first block is 1.
`all` joins every layer that the model offers, and the output.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

NATIVE = "native"  # in a sweep file, this stands for each model's own geometry
OUTPUT, ALL = "output", "all"
LAYER_PATTERN = r"layer_([1-9][0-9]{0,3})"


@dataclass(frozen=True)
class GeometryEntry:
    """Where a subclass of `tasks.geometry.base.Geometry` is, and the paper's strength of whitening in that space."""

    code: str
    strength: float


GEOMETRIES = {
    "euclidean": GeometryEntry("tasks.geometry.spaces:Euclidean", strength=1.0),
    "spherical": GeometryEntry("tasks.geometry.spaces:Spherical", strength=0.5),
    "hyperbolic": GeometryEntry("tasks.geometry.spaces:Hyperbolic", strength=1.0),
}


@dataclass(frozen=True)
class WeightingEntry:
    """What planning and reports need to know of a weighting.

    Attributes:
        code: Where its function is. That takes the training points with equal weights, and returns their weights.
        reads: The names of the axes whose values the function gets as keyword arguments.
        aligned: Whether the function also gets each image's `similarities` to the prompt of its pair.
        reads_attrs: Whether the weights depend on the training images' attributes.
    """

    code: str
    reads: tuple[str, ...] = ()
    aligned: bool = False
    reads_attrs: bool = False


_MODULE = "tasks.fitting.sample_weights"
WEIGHTINGS = {
    "alignment": WeightingEntry(f"{_MODULE}:alignment", ("temperature",), aligned=True, reads_attrs=True),
    "uniform": WeightingEntry(f"{_MODULE}:uniform", reads_attrs=True),
    "sample": WeightingEntry(f"{_MODULE}:sample"),
    "class": WeightingEntry(f"{_MODULE}:by_class"),
    "afr": WeightingEntry(f"{_MODULE}:afr", ("afr_gamma", "linear_penalty")),
}


def is_aligned(weighting: str | None) -> bool:
    """Return whether a weighting's weights come from the images' similarity to their prompts."""
    return weighting in WEIGHTINGS and WEIGHTINGS[weighting].aligned


def layer_name(number: int) -> str:
    """Return a layer's name, which is both a value of `features` and the name of an array in a file of embeddings."""
    return f"layer_{number}"


def layer_number(name: str | None) -> int | None:
    """Return the `N` of the name `layer_N`, or None for any other name."""
    return int(match[1]) if (match := re.fullmatch(LAYER_PATTERN, name or "")) else None


def layers_read(features: str | None, offered: Collection[int]) -> list[int]:
    """Return the numbers of the layers that a cell reads, given those that its model offers."""
    if features == ALL:
        return sorted(offered)
    return [number] if (number := layer_number(features)) else []


def parts_read(features: str | None, offered: Collection[int]) -> list[str]:
    """Name the vectors that a cell is fitted on, in the order in which they are joined."""
    layers = [layer_name(number) for number in layers_read(features, offered)]
    return layers if layer_number(features) else [*layers, OUTPUT]


def features_obstacle(features: str, offered: Sequence[int]) -> str | None:
    """Return the reason why a model that offers these layers cannot give `features`, or None if it can."""
    if features != OUTPUT and not offered:
        return "the model has no `layers`"
    if set(layers_read(features, offered)) - set(offered):
        return f"the model's `layers` are {', '.join(map(str, offered))}"
    return None
