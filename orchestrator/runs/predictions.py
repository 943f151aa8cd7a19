"""Each test image's labels beside what one result predicted for it."""

import polars as pl

from orchestrator.runs.files import RunFiles
from tasks.errors import InputError
from tasks.pairs import PairGrid
from tasks.scoring.summary import NO_PAIR
from tasks.study.tasks import TASKS


def predictions_of(
    run: RunFiles, model: str, dataset: str, task: str, file: str | None, split_seed: int | None
) -> pl.DataFrame:
    """Return a row for each test image, with the `predicted_` and any `calibrated_` names in an outcomes `file`.

    Raises:
        InputError: If the run lacks those outcomes.
    """
    arrays = {name: run.outcome(file, name) for name in ("predicted", "calibrated")}
    if (tested := run.test_images(model, dataset, split_seed)) is None or arrays["predicted"] is None:
        raise InputError(f"{run.folder} lacks these outcomes. Run the sweep again; what is cached is not recomputed.")
    frame, attrs, objs = tested
    for name, numbers in arrays.items():
        if numbers is not None:
            attr, obj = PairGrid(len(attrs), len(objs)).split(pl.Series(numbers).replace(NO_PAIR, None))
            parts = {"attr": pl.Series(attrs).gather(attr)} if TASKS[task].predicts_pairs else {}
            parts["obj"] = pl.Series(objs).gather(obj)
            frame = frame.with_columns(column.alias(f"{name}_{kind}") for kind, column in parts.items())
    return frame
