"""What a cell is given. It is plain data and NumPy arrays, so that it travels between processes without copies."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.catalog import PromptKind, is_aligned, method_entry
from tasks.datasets.labels import Labels


@dataclass(frozen=True)
class Settings:
    """How a cell is fitted. What does not apply is None; a zero-shot cell fits nothing, and has no weighting.

    Attributes:
        gls_shrinkage: None lets `gls_pair` choose.
        feasibility: `primitives`, or None for no filter.
        source: `texts`, or None for images.
        shots: How many training images of each pair are drawn with `seed`, or None for all.
    """

    geometry: str
    weighting: str | None = None
    whitening: str = "none"
    base_point: str | None = None
    temperature: float | None = None
    shrinkage: float | None = None
    strength: float | None = None
    gls_shrinkage: float | None = None
    feasibility: str | None = None
    source: str | None = None
    shots: int | None = None
    seed: int | None = None

    @property
    def reads_text(self) -> bool:
        """Whether the cell needs prompts."""
        return self.weighting is None or is_aligned(self.weighting) or self.source is not None


@dataclass(frozen=True)
class Evaluation:
    """One set of metrics that is asked of a cell.

    Attributes:
        top_k: Any numbers of guesses besides 1.
        intrinsic_variance: Whether an analysis also gives the variances of the intrinsic primitives.
    """

    task: str
    method: str | None = None
    world: str | None = None
    top_k: tuple[int, ...] = ()
    intrinsic_variance: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        """The JSON values that identify it in the cache. An option counts only if it is on, so older keys hold."""
        return {name: value for name, value in asdict(self).items() if value is not False}

    @property
    def k(self) -> int:
        """How many candidates of each kind its metrics read."""
        return max(self.top_k, default=1)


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
        pairs |= settings.source is not None
        if is_aligned(settings.weighting):
            pairs |= labels.mask("train")
        method = method_entry(evaluation.method) if evaluation.method else None
        if method and method.zero_shot and method.object_term:
            needed["obj"] = np.arange(objs)
            if evaluation.world:
                needed["attr"] = np.arange(attrs)
        elif method and method.zero_shot and evaluation.world:
            pairs |= labels.candidates(evaluation.world, "test")
            if labels.can_choose():
                pairs |= labels.candidates(evaluation.world, "val")
    if pairs.any():
        needed["pair"] = np.flatnonzero(pairs)
    return needed
