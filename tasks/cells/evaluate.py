"""One cell, from its inputs to its results."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tasks.cell_data.inputs import Embeddings, Evaluation, Settings, Texts
from tasks.cell_data.state import CellState
from tasks.cells.estimator import Estimator
from tasks.datasets.labels import Split
from tasks.errors import NumericalError
from tasks.metrics import Result
from tasks.metrics.analysis import analysis_result
from tasks.metrics.observations import measure


@torch.inference_mode()
def evaluate_cell(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    embeddings: Embeddings,
    texts: Texts,
    *,
    split: Split = "test",
    device: str = "cpu",
) -> list[Result]:
    """Fit a cell once, and return the result of each of `evaluations` on a split."""
    cell = CellState(settings, embeddings, texts, torch.device(device))
    results = [_evaluate(cell, evaluation, split) for evaluation in evaluations]
    if broken := [
        name for result in results for name, value in result.metrics.items() if not math.isfinite(value or 0)
    ]:
        raise NumericalError(f"{broken[0]} is not finite; check the embeddings' scale and the curvature")
    return results


def _evaluate(cell: CellState, evaluation: Evaluation, split: Split) -> Result:
    if evaluation.task == "analysis":  # of the training images, whatever the split
        return analysis_result(cell.primitives, cell.labels, intrinsic_variance=evaluation.intrinsic_variance)
    fit = Estimator.fit(cell, evaluation)
    return replace(
        measure(fit.observe(split), cell.labels, split, fit.validation(), evaluation.top_k), chosen=fit.chosen
    )
