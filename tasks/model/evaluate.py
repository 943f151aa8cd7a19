"""Computing one cell, from its embeddings to its results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

import torch

from tasks.datasets.labels import Split
from tasks.embeddings import Embeddings, Texts
from tasks.errors import NumericalError
from tasks.fitting.cell_points import CellPoints
from tasks.matrices import true_float32
from tasks.metrics import Result
from tasks.model.estimator import Estimator
from tasks.model.vector_scoring import VectorScoring
from tasks.study.settings import Evaluation, Settings


@torch.inference_mode()
@true_float32()
def evaluate_cell(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    images: Embeddings | CellPoints,
    texts: Texts,
    *,
    split: Split = "test",
    device: str = "cpu",
) -> list[Result]:
    """Fit a cell once, and return each evaluation's result on a split.

    The `images` are embeddings, or the points that cells with the same `Settings.of_points` share.

    Raises:
        NumericalError: If no reliable result can be computed from the data.
    """
    scoring = VectorScoring(settings, images, texts, device)
    predicting = [evaluation for evaluation in evaluations if evaluation.task_entry.predicts]
    found = dict(zip(predicting, Estimator(settings, scoring).evaluate(predicting, split), strict=True))
    # A task that predicts nothing describes the training images, whatever the split.
    results = [found.get(each) or resolve_name(each.task_entry.code)(scoring.data, each) for each in evaluations]
    for name, value in (metric for result in results for metric in result.metrics.items()):
        if value is not None and not math.isfinite(value):
            raise NumericalError(f"{name} is not finite; check the embeddings' scale and the curvature")
    return [
        replace(result, seconds=scoring.seconds(each.method)) for each, result in zip(evaluations, results, strict=True)
    ]


def evaluate_trial(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    images: Embeddings | CellPoints,
    texts: Texts,
    *,
    device: str = "cpu",
) -> list[Result]:
    """Score one trial of a tuned cell on the validation split. After a `NumericalError`, the results are empty."""
    try:
        return evaluate_cell(settings, evaluations, images, texts, split="val", device=device)
    except NumericalError:
        return [Result({}) for _ in evaluations]
