"""The data that a method is fitted on. Each part is computed once, and only if a method asks for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import Embeddings, Texts
from tasks.fitting.features import Features
from tasks.fitting.point_map import PointMap, make_geometry
from tasks.fitting.primitives import Primitives
from tasks.fitting.regression import Regression
from tasks.fitting.sample_weights import plugin_weights
from tasks.fitting.whitening import Whitening
from tasks.study.settings import Settings
from tasks.study.weightings import WEIGHTINGS, is_aligned


class TrainingSet:
    """A cell's labelled points, with the primitives that are fitted to them.

    It applies the settings that all methods share, such as whitening and weighting, so that no method has to.

    Attributes:
        labels: The dataset's labels, without the training images that the settings leave out.
        geometry: The space of the points.
        device: The device that holds the tensors.
    """

    def __init__(self, settings: Settings, embeddings: Embeddings, texts: Texts, device: torch.device) -> None:
        self._settings, self.device = settings, device
        self.labels = settings.select_images(embeddings.labels)
        self._vectors, self._texts = embeddings.vectors, texts
        self._native = make_geometry(embeddings.geometry, embeddings.curvature)
        self._unwhitened = PointMap(embeddings.geometry, embeddings.curvature)
        if settings["geometry"] != embeddings.geometry:
            squares = self._map_split("train", lambda vectors, _: vectors.square().sum(dim=1))
            self._unwhitened = PointMap(settings["geometry"], scale=float(squares.mean().sqrt()))
        self.geometry = self._unwhitened.geometry
        self._points: dict[Split, Tensor] = {}

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Copy `array`, which may be read-only, to a tensor on the cell's device."""
        return torch.tensor(array, device=self.device)

    @cached_property
    def point_map(self) -> PointMap:
        """The map from an image's stored vector to its point. The first access fits the whitening, if any."""
        if self._settings["whitening"] == "none":
            return self._unwhitened
        shrinkage, strength = self._settings["shrinkage"], self._settings["strength"]
        points = self._map_split("train", lambda vectors, _: self._unwhitened.points(vectors))
        whitening = Whitening.fit(self.geometry, points, shrinkage=shrinkage, strength=strength)
        self._points["train"] = whitening.apply_(points)
        return replace(self._unwhitened, whitening=whitening)

    def points(self, split: Split) -> Tensor:
        """Return a split's images as `(n, d)` points in the cell's geometry, whitened if the cell uses whitening."""
        point_map = self.point_map
        if split not in self._points:
            self._points[split] = self._map_split(split, lambda vectors, _: point_map.points(vectors))
        return self._points[split]

    def text_points(self, kind: PromptKind, numbers: Tensor | None = None) -> Tensor:
        """Return prompt embeddings as points in the model's own geometry.

        `numbers` selects the pairs or concepts. If it is None, all prompts of this `kind` are returned.
        """
        table = self._texts[kind]
        rows = slice(None) if numbers is None else np.searchsorted(table.numbers, numbers.cpu().numpy())
        return self._native.from_stored(self.tensor(table.vectors[rows]).double())

    @cached_property
    def primitives(self) -> Primitives:
        """The primitives of the training images, or of all pairs' prompts with `source: texts`.

        A zero-shot cell has no weighting of its own, and uses `uniform`.
        """
        settings, weighting = self._settings, self._settings["weighting"] or "uniform"
        if settings["source"] is None:
            points, pairs = self.points("train"), self.tensor(self.labels.pairs_of("train"))
        else:
            table = self._texts["pair"]
            points = self._map_rows(table.vectors, table.numbers, lambda vectors, _: self.point_map.points(vectors))
            pairs = self.tensor(table.numbers)
        if weighting not in WEIGHTINGS:
            weights = plugin_weights(weighting, points, pairs)
        else:
            alignment = (self._alignment(pairs), settings["temperature"]) if is_aligned(weighting) else ()
            weights = resolve_name(WEIGHTINGS[weighting].code)(pairs, *alignment)
        weighted_base = settings["base_point"] in (None, "weighted")
        return Primitives(self.geometry, points, pairs, weights, self.labels.shape, weighted_base)

    @cached_property
    def regression(self) -> Regression:
        """The least-squares fit to the points and weights of `primitives`."""
        return Regression.fit(self.primitives)

    @cached_property
    def features(self) -> Features:
        """The standardised points of `primitives`, on which the baselines are fitted."""
        return Features(self.primitives)

    def _alignment(self, pairs: Tensor) -> Tensor:
        """Return each training image's similarity to its pair's prompt, before whitening or a change of geometry."""

        def similarity(vectors: Tensor, rows: slice) -> Tensor:
            queries = self._native.as_query(self._native.from_stored(vectors))
            return torch.linalg.vecdot(queries, self._native.as_key(self.text_points("pair", pairs[rows])))

        return self._map_split("train", similarity)

    def _map_split(self, split: Split, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        return self._map_rows(self._vectors, self.labels.rows(split), function)

    def _map_rows(
        self, vectors: NDArray[np.float32], chosen: NDArray[np.int64], function: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """Apply `function` to the `chosen` rows of `vectors`, and return the results as one tensor.

        The rows are converted to float64 one block at a time, so they are never all copied at once. `function` gets a
        block and that block's slice of `chosen`.
        """
        result: Tensor | None = None
        for rows in row_blocks(len(chosen), vectors.shape[1], self.device):
            block = function(torch.from_numpy(vectors[chosen[rows]]).to(self.device, torch.float64), rows)
            if result is None:
                result = block.new_empty(len(chosen), *block.shape[1:])
            result[rows] = block
        assert result is not None, "the split has no images"
        return result
