"""A method fitted on training images, with the settings that validation images chose for it. It sees no test image."""

from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Self

import torch
from torch import Tensor

from tasks.catalog import method_entry
from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.datasets.labels import Split
from tasks.fitting.feasibility import feasibility
from tasks.methods.base import Method
from tasks.metrics.observations import Observation, criterion
from tasks.metrics.threshold import Thresholds
from tasks.scoring.scorer import guess_objects
from tasks.scoring.summary import Summary


@dataclass(frozen=True)
class Estimator:
    """One evaluation's method in one cell.

    Attributes:
        allowed: `(A, O)` the pairs that may compete: those with the primitives that the method needs, if feasible.
        chosen: What the sweep's settings left open.
    """

    cell: CellState
    evaluation: Evaluation
    method: Method
    allowed: Tensor
    chosen: dict[str, float]
    _observations: dict[Split, Observation] = field(default_factory=dict, init=False)

    @classmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> Self:
        """Of equally good choices, the first is taken. A feasibility threshold is chosen last."""
        entry, allowed = (
            method_entry(str(evaluation.method)),
            torch.ones(cell.labels.shape, dtype=torch.bool, device=cell.device),
        )
        if not entry.zero_shot:
            allowed = cell.primitives.present("attr")[:, None] & cell.primitives.present("obj")
        methods = resolve_name(entry.code).fit(cell, evaluation)
        best, *others = fits = [cls(cell, evaluation, method, allowed, method.chosen()) for method in methods]
        if others:
            best = max(fits, key=lambda fit: criterion(fit.observe("val"), cell.labels))
        return best._feasible() if cell.settings.feasibility else best

    def candidates(self, split: Split) -> Tensor:
        """`(A, O)` the pairs that compete for a split's images."""
        return self.allowed & self.cell.tensor(self.cell.labels.candidates(self.evaluation.world or "open", split))

    def observe(self, split: Split) -> Observation:
        """Score a split's images."""
        if split not in self._observations:
            if self.evaluation.task == "czsl":
                (self._observations[split],) = self._summaries(split, [self.candidates(split)], self.evaluation.k)
            else:
                scores = self.method.object_scores(self.cell.points(split)).masked_fill(
                    ~self.allowed.any(dim=0), -torch.inf
                )
                self._observations[split] = guess_objects(scores, self.cell.tensor(self.cell.labels.pairs_of(split)))
        return self._observations[split]

    def validation(self) -> Observation | None:
        """That of the validation split, if it can choose a bias."""
        return self.observe("val") if self.evaluation.task == "czsl" and self.cell.labels.can_choose() else None

    def _summaries(self, split: Split, masks: list[Tensor], k: int) -> list[Summary]:
        cell, scorer = self.cell, self.method.scorer(self.cell.points(split))
        true_pairs, seen = cell.tensor(cell.labels.pairs_of(split)), cell.tensor(cell.labels.mask("train"))
        # No choice reads the paper's calibration.
        return [scorer.summarise(true_pairs, seen, mask, k=k, softmax=split == "test") for mask in masks]

    def _feasible(self) -> Self:
        cell = self.cell
        thresholds = thresholds_of(cell, self.allowed)
        threshold = thresholds.choose(self._summaries("val", list(map(cell.tensor, thresholds.bands())), 1))
        chosen = self.chosen | {"feasibility_threshold": threshold}
        return replace(self, allowed=cell.tensor(thresholds.kept(threshold)), chosen=chosen)


def thresholds_of(cell: CellState, allowed: Tensor) -> Thresholds:
    """Those of the feasibility that a cell's primitives give."""
    values = feasibility(cell.primitives, cell.tensor(cell.labels.mask("train")))
    return Thresholds(values.cpu().numpy(), cell.labels, allowed.cpu().numpy())
