"""The types that pass between an encoder and the rest of the program. They need neither torch nor pydantic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Both lists are ordered from the most exact to the least exact.
PRECISIONS = ("float32", "float16", "bfloat16")
DECODERS = (
    "pil",  # PIL decodes, and the model's own preprocessing makes float32 inputs
    "uint8",  # PIL decodes, the CPU shrinks large images as bytes, and the device does the rest
    "nvjpeg",  # the GPU decodes, resizes and normalises
)

_PROBE_ROUNDING = 3e-3  # as a share of its length. A plug-in may compute in half precision

OTHER_POOLING = -1  # stands for a layer's number, to name a backbone's output in the pooling that it does not use


class Mode(NamedTuple):
    """The precision and the image decoder with which an encoder runs.

    The mode is part of the identity of a model's image vectors, so vectors of different modes are never mixed.
    """

    precision: str = "float32"
    decoder: str = "pil"


@dataclass(frozen=True)
class Profile:
    """The facts that are known only once a model is loaded.

    Attributes:
        curvature: The curvature of a hyperbolic model.
        device: The type of the model's device.
        probe: If the model's identity does not cover its weights, part of its vectors of some fixed inputs. These
            show whether the weights have changed.
    """

    curvature: float | None
    device: str
    probe: list[float] | None = None


def are_same_probes(first: list[float] | None, second: list[float] | None) -> bool:
    """Return whether two probes could be of one model. A model that has no probe is covered by its identity."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and math.dist(first, second) <= _PROBE_ROUNDING * math.hypot(*first)


@dataclass(frozen=True)
class Embedded:
    """The result of embedding some images or prompts.

    Attributes:
        vectors: The `(n, d)` vectors of the inputs that could be embedded, in input order.
        rejected: The reason why each other input could not be embedded, by the input's index.
        layers: The `(n, width)` vectors of each inner layer that the model offers, by the layer's number, and any
            under `OTHER_POOLING`.
        companions: What further models made of the same decoded images, by their names.
    """

    vectors: NDArray[np.float32]
    rejected: dict[int, str]
    layers: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    companions: Mapping[str, "Embedded"] = field(default_factory=dict)

    @property
    def parts(self) -> dict[int | None, NDArray[np.float32]]:
        """All its vectors: those of the output under None, and those of each layer under its number."""
        return dict([(None, self.vectors), *self.layers.items()])


def flawed_rows(vectors: NDArray[np.float32]) -> dict[int, str]:
    """Return the rows of `(n, d)` vectors that are zero or not finite, as a mapping from index to description."""
    highest, lowest = vectors.max(axis=1, initial=0), vectors.min(axis=1, initial=0)  # both are NaN if any number is
    finite, zero = np.isfinite(highest) & np.isfinite(lowest), (highest == 0) & (lowest == 0)
    return {int(row): "is zero" if zero[row] else "holds NaN or infinity" for row in np.flatnonzero(~finite | zero)}
