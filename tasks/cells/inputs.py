"""What a cell is given. It is plain data and NumPy arrays, so that it travels between processes without copies."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tasks.catalog import METHODS, WEIGHTINGS, PromptKind
from tasks.datasets.labels import Labels


@dataclass(frozen=True)
class Settings:
    """How a cell is fitted. What does not apply is None; a zero-shot cell fits nothing, and has no weighting."""

    geometry: str
    weighting: str | None = None
    whitening: str = "none"
    base_point: str | None = None
    temperature: float | None = None
    shrinkage: float | None = None
    strength: float | None = None

    @property
    def aligned(self) -> bool:
        """Whether the weights come from prompts."""
        return self.weighting is not None and WEIGHTINGS[self.weighting].aligned


@dataclass(frozen=True)
class Evaluation:
    """One set of metrics that is asked of a cell."""

    task: str
    method: str | None = None
    world: str | None = None


@dataclass(frozen=True)
class Embeddings:
    """A dataset as one model sees it.

    Attributes:
        labels: The images' labels.
        vectors: `(n, d)` the images' stored vectors.
        geometry: The model's own geometry.
        curvature: The model's `c`, if that geometry is hyperbolic.
    """

    labels: Labels
    vectors: NDArray[np.float32]
    geometry: str
    curvature: float | None = None


@dataclass(frozen=True)
class TextTable:
    """The stored vectors of one kind of prompt, for the pairs or concepts with these `numbers`, in order."""

    numbers: NDArray[np.int64]
    vectors: NDArray[np.float32]


Texts = dict[PromptKind, TextTable]


def prompts_needed(labels: Labels, work: Iterable[tuple[Settings, Evaluation]]) -> dict[PromptKind, NDArray[np.int64]]:
    """The numbers of the pairs, attributes and objects whose prompts `work` reads."""
    attrs, objs = labels.shape
    pairs = np.zeros(labels.shape, dtype=bool)
    needed: dict[PromptKind, NDArray[np.int64]] = {}
    for settings, evaluation in work:
        if settings.aligned:
            pairs |= labels.mask("train")
        method = METHODS[evaluation.method] if evaluation.method else None
        if method and method.zero_shot and method.additive:
            needed["obj"] = np.arange(objs)
            if evaluation.world:
                needed["attr"] = np.arange(attrs)
        elif method and method.zero_shot and evaluation.world:
            pairs |= labels.candidates(evaluation.world, "test")
            if labels.can_calibrate():
                pairs |= labels.candidates(evaluation.world, "val")
    if pairs.any():
        needed["pair"] = np.flatnonzero(pairs)
    return needed
