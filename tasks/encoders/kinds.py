"""The encoders, by the names that a sweep file uses."""

from tasks.encoders.base import ModelSpec
from tasks.encoders.meru import MeruSpec
from tasks.encoders.open_clip import OpenClipSpec
from tasks.encoders.precomputed import PrecomputedSpec, ScoresSpec
from tasks.encoders.talk2dino import Talk2DinoSpec
from tasks.encoders.transformers import TransformersSpec

ENCODERS: dict[str, type[ModelSpec]] = {
    "transformers": TransformersSpec,
    "open_clip": OpenClipSpec,
    "meru": MeruSpec,
    "talk2dino": Talk2DinoSpec,
    "precomputed": PrecomputedSpec,
    "scores": ScoresSpec,
}
