"""A rough estimate of the time that a cell takes. The constants come from `benchmarks.cells` and `benchmarks.paper`."""

from collections.abc import Iterator

from orchestrator.planning.plan import WorkUnit
from tasks.datasets.labels import Labels
from tasks.study.settings import is_zero_shot

RAY_START_SECONDS = 15.0  # to start and stop Ray, with its workers' imports
# Seconds on one core: a cell's fixed cost, the cost per number in its embeddings, and the cost per image-pair score.
_CELL_SECONDS, _NUMBER_SECONDS, _SCORE_SECONDS = 0.1, 1e-7, 2e-9


def scored_images(labels: Labels) -> int:
    """Return how many images a cell scores."""
    return len(labels.rows("val")) + len(labels.rows("test"))


def pair_scores(unit: WorkUnit, labels: Labels) -> Iterator[int]:
    """Yield the number of image-pair scores for each evaluation whose method visits every pair."""
    for evaluation in unit.evaluations:
        if evaluation.world and evaluation.method_entry.visits_every_pair:
            yield scored_images(labels) * int(labels.candidates(evaluation.world, "test").sum())


def cell_seconds(unit: WorkUnit, labels: Labels, width: int) -> float:
    """Return the seconds that one fit and its scoring take on one core, without the products with prompts."""
    images = scored_images(labels) if is_zero_shot(unit.cell.settings) else len(labels.pairs)
    return _CELL_SECONDS + _NUMBER_SECONDS * width * images + _SCORE_SECONDS * sum(pair_scores(unit, labels))
