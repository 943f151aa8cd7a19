"""A dataset's images as points of a cell's geometry. Cells that differ only in how they use the points share them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.datasets.labels import Labels, Split
from tasks.embeddings import Embeddings
from tasks.fitting.point_map import Joining, PointMap
from tasks.fitting.whitening import Whitening
from tasks.memory import unlocked_property
from tasks.study.features import ALL, parts_read
from tasks.study.settings import Settings

Parts = Sequence[NDArray[np.float32]]  # arrays that each have a row for the same images or prompts
# A function of a block of float64 vectors, and of that block's slice of all the rows that are being mapped.
BlockFunction = Callable[[Tensor, slice], Tensor]


class CellPoints:
    """The points of each split, whitened if the settings ask for that. Each is computed once, when it is asked for.

    Attributes:
        settings: Those of the cell's settings that determine the points.
        labels: The dataset's labels, without the training images that the settings leave out.
        geometry: The space of the points.
        native_map: The map from the output's vectors to points of the model's own geometry.
        device: The device that holds the tensors.
    """

    def __init__(
        self, settings: Settings, embeddings: Embeddings, device: torch.device, labels: Labels | None = None
    ) -> None:
        self.settings, self.device, self._embeddings = (settings := settings.of_points()), device, embeddings
        self.labels = labels or settings.select_images(embeddings.labels)
        self.native_map, self._output = PointMap(embeddings.geometry, embeddings.curvature), embeddings.vectors
        self._parts = [embeddings.part(name) for name in parts_read(settings["features"], embeddings.layers)]
        self._unwhitened = self.native_map
        if settings["features"] == ALL:
            vectors = self._map_features("train", lambda vectors, _: vectors)
            joining = Joining.fit(vectors, [part.shape[1] for part in self._parts])
            self._unwhitened = PointMap(settings["geometry"], joining=joining)
        elif settings["features"] or settings["geometry"] != embeddings.geometry:  # a layer is in no model's geometry
            squares = self._map_features("train", lambda vectors, _: torch.linalg.vector_norm(vectors, dim=1) ** 2)
            self._unwhitened = PointMap(settings["geometry"], scale=float(squares.mean().sqrt()))
        self.geometry = self._unwhitened.geometry
        self._points: dict[Split, Tensor] = {}

    def relabelled(self, labels: Labels) -> "CellPoints":
        """Return the points of the same images under another split, on whose training images all is fitted anew."""
        return CellPoints(self.settings, self._embeddings, self.device, labels)

    @unlocked_property
    def point_map(self) -> PointMap:
        """The map from an image's stored vector to its point. The first access fits the whitening, if any."""
        if self.settings["whitening"] == "none":
            return self._unwhitened
        shrinkage, strength = self.settings["shrinkage"], self.settings["strength"]
        points = self._map_features("train", lambda vectors, _: self._unwhitened.points(vectors))
        whitening = Whitening.fit(self.geometry, points, shrinkage=shrinkage, strength=strength)
        self._points["train"] = whitening.apply_(points)
        return replace(self._unwhitened, whitening=whitening)

    def of_split(self, split: Split) -> Tensor:
        """Return a split's images as `(n, d)` points. The caller must not change them."""
        point_map = self.point_map
        if split not in self._points:
            self._points[split] = self._map_features(split, lambda vectors, _: point_map.points(vectors))
        return self._points[split]

    def map_output(self, split: Split, function: BlockFunction) -> Tensor:
        """Apply `function` to the vectors that the model's output gives a split's images."""
        return map_rows([self._output], self.labels.rows(split), function, self.device)

    def _map_features(self, split: Split, function: BlockFunction) -> Tensor:
        return map_rows(self._parts, self.labels.rows(split), function, self.device)


def map_rows(parts: Parts, chosen: NDArray[np.int64], function: BlockFunction, device: torch.device) -> Tensor:
    """Apply `function` to the `chosen` rows of the `parts` side by side, and return the results as one tensor.

    The rows are converted to float64 one block at a time, so they are never all copied at once.
    """
    result: Tensor | None = None
    for rows in row_blocks(len(chosen), sum(part.shape[1] for part in parts), device):
        first, *others = (part[chosen[rows]] for part in parts)
        vectors = np.hstack([first, *others]) if others else first
        block = function(torch.from_numpy(vectors).to(device, torch.float64), rows)
        if result is None:
            result = block.new_empty(len(chosen), *block.shape[1:])
        result[rows] = block
    assert result is not None, "the split has no images"
    return result
