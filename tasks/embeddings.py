"""The embeddings that a cell works on. They are NumPy arrays, which processes can share without copying."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, PromptKind
from tasks.study.choices import is_aligned, layer_number
from tasks.study.settings import Evaluation, Settings


@dataclass(frozen=True)
class Embeddings:
    """One model's embeddings of one dataset's images.

    Attributes:
        labels: The images' labels.
        vectors: `(n, d)` the images' vectors, as the model gave them. Those that no cell reads may be NaN.
        geometry: The model's own geometry.
        curvature: The model's curvature, if that geometry is hyperbolic.
        layers: `(n, width)` the vectors of those inner layers that are needed, by the layer's number.
    """

    labels: Labels
    vectors: NDArray[np.float32]
    geometry: str
    curvature: float | None = None
    layers: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)

    def part(self, name: str) -> NDArray[np.float32]:
        """Return the vectors that are called `output` or `layer_N`."""
        return self.layers[number] if (number := layer_number(name)) else self.vectors

    @property
    def nbytes(self) -> int:
        """The size of all its vectors."""
        return sum(vectors.nbytes for vectors in (self.vectors, *self.layers.values()))


@dataclass(frozen=True)
class TextTable:
    """The embeddings of one kind of prompt: those of pairs, of attributes or of objects.

    Attributes:
        numbers: `(m,)` the number of the pair or concept that each row describes, in ascending order.
        vectors: `(m, d)` the prompts' embeddings.
    """

    numbers: NDArray[np.int64]
    vectors: NDArray[np.float32]


Texts = dict[PromptKind, TextTable]


def ensemble_mean(templates: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Average the `(m, d)` vectors that each template gives for the same pairs or concepts.

    As is usual with CLIP, every vector is scaled to length 1 before the mean is taken. The result then gets the mean of
    the original lengths, which matter outside the sphere.
    """
    directions, lengths, count = np.zeros(()), np.zeros(()), 0
    for vectors in templates:
        length = np.linalg.norm(vectors, axis=1, keepdims=True).astype(np.float64)
        directions, lengths, count = directions + vectors / length, lengths + length, count + 1
    norms = np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-12)  # opposite vectors could cancel
    return (directions / norms * lengths / count).astype(np.float32)


def prompts_needed(labels: Labels, work: Iterable[tuple[Settings, Evaluation]]) -> dict[PromptKind, NDArray[np.int64]]:
    """Return, for each kind of prompt, the numbers of the pairs or concepts whose prompts must be embedded.

    Each item of `work` is a cell's settings with one of the cell's evaluations.
    """
    concepts = {"attr": np.arange(labels.shape.attrs), "obj": np.arange(labels.shape.objs)}
    pairs = np.zeros(labels.shape, dtype=bool)
    needed: dict[PromptKind, NDArray[np.int64]] = {}
    for settings, evaluation in work:
        if settings["source"] == "texts" or evaluation.method_entry.mixes_in_text or "pair" in evaluation.extra_prompts:
            pairs[:] = True
        needed |= {kind: concepts[kind] for kind in evaluation.extra_prompts if kind != "pair"}
        if is_aligned(settings["weighting"]):
            pairs |= labels.mask("train")
        if evaluation.method_entry.prompts == "concepts":
            needed["obj"] = concepts["obj"]
            if evaluation.task_entry.predicts_pairs:
                needed["attr"] = concepts["attr"]
        elif evaluation.method_entry.prompts == "pairs" and evaluation.world:
            pairs |= labels.candidates(evaluation.world, "test")
            if evaluation.task_entry.can_choose(labels):
                pairs |= labels.candidates(evaluation.world, "val")
    if pairs.any():
        needed["pair"] = np.flatnonzero(pairs)
    return needed
