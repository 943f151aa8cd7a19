"""A cell's points and fitted parts, each computed once and only if something asks for it."""

from collections.abc import Callable
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.catalog import GEOMETRIES, WEIGHTINGS, PromptKind
from tasks.cells.inputs import Embeddings, Settings, Texts
from tasks.datasets.labels import Split
from tasks.fitting.primitives import Primitives
from tasks.fitting.whitening import Whitening
from tasks.geometry.base import Geometry


def make_geometry(name: str, curvature: float | None = None) -> Geometry:
    """The geometry of that name, with a model's curvature if it has one."""
    return resolve_name(GEOMETRIES[name].code)(*([] if curvature is None else [curvature]))


class CellState:
    """What methods read: the cell's `geometry`, its `primitives`, and the points of images and prompts."""

    def __init__(self, settings: Settings, embeddings: Embeddings, texts: Texts, device: torch.device) -> None:
        self.settings, self.labels, self.device = settings, embeddings.labels, device
        self._vectors, self._texts = embeddings.vectors, texts
        self._native = make_geometry(embeddings.geometry, embeddings.curvature)
        self.geometry = self._native if settings.geometry == embeddings.geometry else make_geometry(settings.geometry)
        self._points: dict[Split, Tensor] = {}

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """A copy of `array`, which may be read-only, on the cell's device."""
        return torch.tensor(array, device=self.device)

    def points(self, split: Split) -> Tensor:
        """`(n, d)` the split's images in the cell's geometry, whitened if the cell is."""
        if split == "train":
            return self._training[0]
        if split not in self._points:
            points = self._unwhitened(split)
            whitening = None if self.settings.whitening == "none" else self._training[1]
            self._points[split] = whitening.apply_(points) if whitening else points
        return self._points[split]

    def text_points(self, kind: PromptKind, numbers: Tensor | None = None) -> Tensor:
        """The prompts of the pairs or concepts with these numbers, or all, in the model's own geometry."""
        table = self._texts[kind]
        rows = slice(None) if numbers is None else np.searchsorted(table.numbers, numbers.cpu().numpy())
        return self._native.from_stored(self.tensor(table.vectors[rows]).double())

    @cached_property
    def primitives(self) -> Primitives:
        """The primitives of the training images."""
        settings, pairs = self.settings, self.tensor(self.labels.pairs_of("train"))
        assert settings.weighting is not None, "a zero-shot cell has no primitives"
        weigh = resolve_name(WEIGHTINGS[settings.weighting].code)
        weights = weigh(pairs, self._alignment(pairs), settings.temperature) if settings.aligned else weigh(pairs)
        weighted_base = settings.base_point == "weighted"
        return Primitives(self.geometry, self.points("train"), pairs, weights, self.labels.shape, weighted_base)

    @cached_property
    def _training(self) -> tuple[Tensor, Whitening | None]:
        points, shrinkage, strength = self._unwhitened("train"), self.settings.shrinkage, self.settings.strength
        if self.settings.whitening == "none":
            return points, None
        assert shrinkage is not None and strength is not None
        whitening = Whitening.fit(self.geometry, points, shrinkage=shrinkage, strength=strength)
        return whitening.apply_(points), whitening

    @cached_property
    def _scale(self) -> float:
        """The RMS length of the stored training vectors."""
        return float(self._map("train", lambda vectors, _: vectors.square().sum(dim=1)).mean().sqrt())

    def _unwhitened(self, split: Split) -> Tensor:
        native = self.geometry is self._native
        place = self.geometry.from_stored if native else partial(self.geometry.from_foreign, scale=self._scale)
        return self._map(split, lambda vectors, _: place(vectors))

    def _alignment(self, pairs: Tensor) -> Tensor:
        """Each training image's similarity to its pair's prompt, before any whitening or change of geometry."""

        def similarity(vectors: Tensor, rows: slice) -> Tensor:
            queries = self._native.as_query(self._native.from_stored(vectors))
            return torch.linalg.vecdot(queries, self._native.as_key(self.text_points("pair", pairs[rows])))

        return self._map("train", similarity)

    def _map(self, split: Split, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply `function` to the split's stored vectors in float64 blocks, so that they are never all copied."""
        images = self.labels.rows(split)
        result: Tensor | None = None
        for rows in row_blocks(len(images), self._vectors.shape[1], self.device):
            block = function(torch.from_numpy(self._vectors[images[rows]]).to(self.device, torch.float64), rows)
            if result is None:
                result = block.new_empty(len(images), *block.shape[1:])
            result[rows] = block
        assert result is not None, f"the {split} split has no images"
        return result
