"""The data that a method is fitted on. Each part is computed once, and only if a method asks for it."""

import warnings
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import Texts
from tasks.fitting.features import Features
from tasks.fitting.points import CellPoints, map_rows, unlocked_property
from tasks.fitting.primitives import Primitives, Regression
from tasks.fitting.sample_weights import plugin_weights
from tasks.geometry.base import Geometry
from tasks.matrices import blocks_of, multiply, row_blocks
from tasks.study.choices import WEIGHTINGS
from tasks.study.settings import Settings


@dataclass(frozen=True)
class PromptKeys:
    """The embeddings of one kind of prompt. They stay on the CPU, in float32, until some of them are asked for.

    Attributes:
        geometry: The model's own geometry.
        numbers: `(m,)` the pair or concept that each row describes, in ascending order.
        vectors: `(m, d)` the embeddings, as the model gave them.
    """

    geometry: Geometry
    numbers: Tensor
    vectors: Tensor

    def __call__(self, numbers: Tensor) -> Tensor:
        """Return the float64 keys of some pairs or concepts, on the device of their `numbers`."""
        vectors = self.vectors[torch.searchsorted(self.numbers, numbers.cpu())].to(numbers.device, torch.float64)
        return self.geometry.as_key(self.geometry.from_stored(vectors))

    def covariance(self, numbers: Tensor) -> Tensor:
        """Return the covariance of some keys, which are never all held at once."""
        first = self(numbers[:1])[0]  # measuring from one key keeps a small spread from being lost to rounding
        sums, products = torch.zeros_like(first), first.new_zeros(len(first), len(first))
        for rows in row_blocks(len(numbers), len(first), numbers.device):
            offsets = self(numbers[rows]) - first
            sums += offsets.sum(dim=0)
            products += multiply(offsets.T, offsets)
        return products / len(numbers) - torch.outer(sums, sums) / len(numbers) ** 2


class TrainingSet:
    """A cell's labelled points, with the primitives that are fitted to them.

    It applies the settings that all methods share, such as whitening and weighting, so that no method has to. Its
    `labels`, `geometry`, `native_map` and `device` are those of its `cell_points`.
    """

    def __init__(self, settings: Settings, cell_points: CellPoints, texts: Texts) -> None:
        assert cell_points.settings == settings.of_points(), "the points are those of another cell"
        self.settings, self.cell_points, self.texts = settings, cell_points, texts
        self.labels, self.geometry = cell_points.labels, cell_points.geometry
        self.native_map, self.device = cell_points.native_map, cell_points.device

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Copy `array`, which may be read-only, to a tensor on the cell's device."""
        return torch.tensor(array, device=self.device)

    def points(self, split: Split) -> Tensor:
        """Return a split's images as `(n, d)` points in the cell's geometry, whitened if the cell uses whitening."""
        return self.cell_points.of_split(split)

    def queries(self, split: Split) -> Tensor:
        """Return the output's vectors of a split's images in the form that is multiplied with `prompt_keys`."""
        return self.cell_points.map_output(split, lambda vectors, _: self.native_map.queries(vectors))

    def prompt_keys(self, kind: PromptKind) -> PromptKeys:
        """Return the embeddings of one kind of prompt, without copying them."""
        table = self.texts[kind]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
            return PromptKeys(self.native_map.geometry, *map(torch.from_numpy, (table.numbers, table.vectors)))

    @unlocked_property
    def scorable(self) -> Tensor:
        """An `(A, O)` mask of the pairs whose attribute and object both have a primitive."""
        return self.primitives.present("attr")[:, None] & self.primitives.present("obj")

    @unlocked_property
    def text_spread(self) -> float:
        """The RMS, over the training images, of the standard deviation of their similarities to the pairs' prompts."""
        pairs = self.scorable.flatten().nonzero()[:, 0]
        queries, covariance = self.queries("train"), self.prompt_keys("pair").covariance(pairs)
        return max(float((multiply(queries.T, queries) * covariance).sum()) / len(queries), 0.0) ** 0.5

    @unlocked_property
    def tangent_moments(self) -> tuple[Tensor, Tensor]:
        """The plain means of `z` and of `z z'`, where `z` is a training image's Log at the base point."""
        points, base = self.points("train"), self.primitives.base
        sums = torch.zeros_like(self.geometry.coordinates(base, base))
        squares = torch.outer(sums, sums)
        for rows in blocks_of(points):
            tangents = self.geometry.log_coordinates(base, points[rows])
            sums += tangents.sum(dim=0)
            squares += multiply(tangents.T, tangents)
        return sums / len(points), squares / len(points)

    @unlocked_property
    def primitives(self) -> Primitives:
        """The primitives of the training images, or of all pairs' prompts with `source: texts`.

        A zero-shot cell has no weighting of its own, and uses `uniform`.
        """
        settings, weighting = self.settings, self.settings["weighting"] or "uniform"
        if settings["source"] is None:
            points, pairs = self.points("train"), self.tensor(self.labels.pairs_of("train"))
        else:
            table, point_map = self.texts["pair"], self.cell_points.point_map
            points = map_rows([table.vectors], table.numbers, lambda vectors, _: point_map.points(vectors), self.device)
            pairs = self.tensor(table.numbers)
        weighted_base = settings["base_point"] in (None, "weighted")
        images = Primitives(self.geometry, points, pairs, points.new_ones(len(pairs)), self.labels.shape, weighted_base)
        if weighting not in WEIGHTINGS:
            return replace(images, weights=plugin_weights(weighting, points, pairs))
        entry = WEIGHTINGS[weighting]
        arguments = {name: settings[name] for name in entry.reads}
        if entry.aligned:
            arguments["similarities"] = self._alignment(pairs)
        return replace(images, weights=resolve_name(entry.code)(images, **arguments))

    @unlocked_property
    def regression(self) -> Regression:
        """The least-squares fit to the points and weights of `primitives`."""
        return Regression.fit(self.primitives)

    @unlocked_property
    def features(self) -> Features:
        """The standardised points of `primitives`, on which the baselines are fitted."""
        return Features(self.primitives)

    def _alignment(self, pairs: Tensor) -> Tensor:
        """Return each training image's similarity to its pair's prompt, before whitening or a change of geometry."""

        def similarity(vectors: Tensor, rows: slice) -> Tensor:
            return torch.linalg.vecdot(self.native_map.queries(vectors), keys_of(pairs[rows]))

        keys_of = self.prompt_keys("pair")
        return self.cell_points.map_output("train", similarity)
