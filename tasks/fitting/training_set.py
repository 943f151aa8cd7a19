"""The data that a method is fitted on. Each part is computed once, and only if a method asks for it."""

from collections.abc import Callable, Sequence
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
from tasks.fitting.joining import Joining
from tasks.fitting.point_map import PointMap
from tasks.fitting.primitives import Primitives
from tasks.fitting.prompt_keys import PromptKeys
from tasks.fitting.regression import Regression
from tasks.fitting.sample_weights import plugin_weights
from tasks.fitting.whitening import Whitening
from tasks.matrices import multiply
from tasks.study.features import ALL, parts_read
from tasks.study.settings import Settings
from tasks.study.weightings import WEIGHTINGS, is_aligned

Parts = Sequence[NDArray[np.float32]]  # arrays that each have a row for the same images or prompts


class TrainingSet:
    """A cell's labelled points, with the primitives that are fitted to them.

    It applies the settings that all methods share, such as whitening and weighting, so that no method has to.

    Attributes:
        labels: The dataset's labels, without the training images that the settings leave out.
        geometry: The space of the points.
        native_map: The map from the output's vectors to points of the model's own geometry.
        device: The device that holds the tensors.
    """

    def __init__(self, settings: Settings, embeddings: Embeddings, texts: Texts, device: torch.device) -> None:
        self._settings, self.device = settings, device
        self.labels = settings.select_images(embeddings.labels)
        self.native_map, self._texts = PointMap(embeddings.geometry, embeddings.curvature), texts
        self._output = embeddings.vectors
        self._parts = [embeddings.part(name) for name in parts_read(settings["features"], embeddings.layers)]
        self._unwhitened = self.native_map
        if settings["features"] == ALL:
            vectors = self._map_split(self._parts, "train", lambda vectors, _: vectors)
            joining = Joining.fit(vectors, [part.shape[1] for part in self._parts])
            self._unwhitened = PointMap(settings["geometry"], joining=joining)
        elif settings["features"] or settings["geometry"] != embeddings.geometry:  # a layer is in no model's geometry
            squares = self._map_split(self._parts, "train", lambda vectors, _: vectors.square().sum(dim=1))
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
        points = self._map_split(self._parts, "train", lambda vectors, _: self._unwhitened.points(vectors))
        whitening = Whitening.fit(self.geometry, points, shrinkage=shrinkage, strength=strength)
        self._points["train"] = whitening.apply_(points)
        return replace(self._unwhitened, whitening=whitening)

    def points(self, split: Split) -> Tensor:
        """Return a split's images as `(n, d)` points in the cell's geometry, whitened if the cell uses whitening."""
        point_map = self.point_map
        if split not in self._points:
            self._points[split] = self._map_split(self._parts, split, lambda vectors, _: point_map.points(vectors))
        return self._points[split]

    def queries(self, split: Split) -> Tensor:
        """Return the output's vectors of a split's images in the form that is multiplied with `prompt_keys`."""
        return self._map_split([self._output], split, lambda vectors, _: self.native_map.queries(vectors))

    def has_prompts(self, kind: PromptKind) -> bool:
        """Return whether the cell was given prompts of this kind."""
        return kind in self._texts

    def prompt_keys(self, kind: PromptKind) -> PromptKeys:
        """Return the embeddings of one kind of prompt."""
        return PromptKeys.of(self.native_map.geometry, self._texts[kind])

    @cached_property
    def scorable(self) -> Tensor:
        """An `(A, O)` mask of the pairs whose attribute and object both have a primitive."""
        return self.primitives.present("attr")[:, None] & self.primitives.present("obj")

    @cached_property
    def text_spread(self) -> float:
        """The RMS, over the training images, of the standard deviation of their similarities to the pairs' prompts."""
        pairs = self.scorable.flatten().nonzero()[:, 0]
        queries, covariance = self.queries("train"), self.prompt_keys("pair").covariance(pairs)
        return max(float((multiply(queries.T, queries) * covariance).sum()) / len(queries), 0.0) ** 0.5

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
            points = self._map_rows([table.vectors], table.numbers, lambda vectors, _: self.point_map.points(vectors))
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
            return torch.linalg.vecdot(self.native_map.queries(vectors), keys_of(pairs[rows]))

        keys_of = self.prompt_keys("pair")
        return self._map_split([self._output], "train", similarity)

    def _map_split(self, parts: Parts, split: Split, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        return self._map_rows(parts, self.labels.rows(split), function)

    def _map_rows(self, parts: Parts, chosen: NDArray[np.int64], function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply `function` to the `chosen` rows of the `parts` side by side, and return the results as one tensor.

        The rows are converted to float64 one block at a time, so they are never all copied at once. `function` gets a
        block and that block's slice of `chosen`.
        """
        result: Tensor | None = None
        for rows in row_blocks(len(chosen), sum(part.shape[1] for part in parts), self.device):
            first, *others = (part[chosen[rows]] for part in parts)
            vectors = np.hstack([first, *others]) if others else first
            block = function(torch.from_numpy(vectors).to(self.device, torch.float64), rows)
            if result is None:
                result = block.new_empty(len(chosen), *block.shape[1:])
            result[rows] = block
        assert result is not None, "the split has no images"
        return result
