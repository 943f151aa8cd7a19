"""The encoders, by the names that a sweep file uses."""

from tasks.encoders.base import ModelSpec
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.encoders.transformers import TransformersSpec

ENCODERS: dict[str, type[ModelSpec]] = {
    "transformers": TransformersSpec,
    "precomputed": PrecomputedSpec,
}
