"""The three tasks. Each turns a cell and one evaluation into a result."""

import math
from collections.abc import Sequence
from pkgutil import resolve_name

import torch

from tasks.catalog import METHODS, TASKS
from tasks.cells.inputs import Embeddings, Evaluation, Settings, Texts
from tasks.cells.state import CellState
from tasks.datasets.labels import Split
from tasks.errors import NumericalError
from tasks.metrics import Result
from tasks.metrics.analysis import analysis_result
from tasks.metrics.observations import measure
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import guess_objects
from tasks.scoring.summary import Summary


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
    results: list[Result] = [
        resolve_name(TASKS[evaluation.task])(cell, evaluation, split) for evaluation in evaluations
    ]
    if broken := [
        name for result in results for name, value in result.metrics.items() if not math.isfinite(value or 0)
    ]:
        raise NumericalError(f"{broken[0]} is not finite; check the embeddings' scale and the curvature")
    return results


def summarise(cell: CellState, method: str, world: str, split: Split, *, k: int = 1) -> Summary:
    """Score a split's images against the candidates of a world."""
    entry, points = METHODS[method], cell.points(split)
    score = resolve_name(entry.code)
    if entry.additive:
        scorer = AdditiveScorer(score(cell, points, "attr"), score(cell, points, "obj"))
    else:
        scorer = score(cell, points)
    candidates = cell.tensor(cell.labels.candidates(world, split))
    if not entry.zero_shot:
        candidates &= cell.primitives.present("attr")[:, None] & cell.primitives.present("obj")
    true_pairs, seen = cell.tensor(cell.labels.pairs_of(split)), cell.tensor(cell.labels.mask("train"))
    return scorer.summarise(true_pairs, seen, candidates, k=k)


def czsl(cell: CellState, evaluation: Evaluation, split: Split) -> Result:
    """Predict each image's pair."""
    assert evaluation.method and evaluation.world
    method, world, calibrates = evaluation.method, evaluation.world, split == "test" and cell.labels.can_calibrate()
    validation = summarise(cell, method, world, "val") if calibrates else None
    return measure(summarise(cell, method, world, split), cell.labels, split, validation)


def robustness(cell: CellState, evaluation: Evaluation, split: Split) -> Result:
    """Predict each image's object, from the object's own term."""
    assert evaluation.method
    entry = METHODS[evaluation.method]
    scores = resolve_name(entry.code)(cell, cell.points(split), "obj")
    if not entry.zero_shot:
        scores = scores.masked_fill(~cell.primitives.present("obj"), -torch.inf)
    return measure(guess_objects(scores, cell.tensor(cell.labels.pairs_of(split))), cell.labels, split)


def analysis(cell: CellState, evaluation: Evaluation, split: Split) -> Result:
    """Describe the training images and their primitives, whatever the split."""
    return analysis_result(cell.primitives, cell.labels)
