"""Each test image's labels beside what one result predicted for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from orchestrator.runs.files import KEY, RunFiles
from tasks.errors import InputError, suggest
from tasks.pairs import PairGrid
from tasks.scoring.summary import NO_PAIR
from tasks.study.axes import AXES
from tasks.study.tasks import TASKS


def predictions(run: RunFiles, **columns: Any) -> pl.DataFrame:
    """Return a row for each test image, with its labels and its predictions without bias and with the calibrated bias.

    Args:
        run: The run to read.
        **columns: Values of the metrics' columns, such as `method="gls_pair"`, that single out one result.

    Raises:
        InputError: If `columns` do not match exactly one result, or the run lacks that result's outcomes.
    """
    if unknown := [name for name in columns if name not in run.metrics.columns]:
        raise InputError(f"unknown column {unknown[0]!r}. {suggest(unknown[0], run.metrics.columns)}")
    columns |= {name: None for name, value in columns.items() if name in AXES and value == AXES[name].no_limit}
    rows = run.metrics.filter(True, *(pl.col(name).eq_missing(value) for name, value in columns.items()))
    found = run.table("outcomes").join(rows.select(*KEY, "split_seed"), on=KEY, nulls_equal=True).unique(KEY)
    if len(found) != 1:
        raise InputError(f"{len(found):,} results have these values, and one is needed.")
    return predictions_of(run, found.row(0, named=True), found["file"].item())


def predictions_of(run: RunFiles, result: Mapping[str, Any], file: str | None) -> pl.DataFrame:
    """Return a row for each test image, with the `predicted_` and any `calibrated_` names in an outcomes `file`.

    `result` says whose outcomes those are, by its `model`, `dataset`, `split_seed` and `task`.

    Raises:
        InputError: If the run lacks those outcomes.
    """
    arrays = {name: run.outcome(file, name) for name in ("predicted", "calibrated")}
    tested = run.test_images(result["model"], result["dataset"], result["split_seed"])
    if tested is None or arrays["predicted"] is None or len(arrays["predicted"]) != len(tested[0]):
        raise InputError(f"{run.folder} lacks these outcomes. Run the sweep again; what is cached is not recomputed.")
    frame, attrs, objs = tested
    for name, numbers in arrays.items():
        if numbers is not None:
            attr, obj = PairGrid(len(attrs), len(objs)).split(pl.Series(numbers).replace(NO_PAIR, None))
            parts = {"attr": pl.Series(attrs).gather(attr)} if TASKS[result["task"]].predicts_pairs else {}
            parts["obj"] = pl.Series(objs).gather(obj)
            frame = frame.with_columns(column.alias(f"{name}_{kind}") for kind, column in parts.items())
    return frame


def has_bias(run: RunFiles, file: str | None) -> bool:
    """Return whether a bias was chosen for the result whose outcomes are in `file`."""
    bias = run.outcome(file, "bias")
    return bias is not None and not np.isnan(bias)


def is_right(prefix: str, *kinds: str) -> pl.Expr:
    """Tell whether an image's `predicted` or `calibrated` labels of these `kinds` (`attr`, `obj`) are all right."""
    return pl.all_horizontal(pl.col(f"{prefix}_{kind}").eq_missing(pl.col(kind)) for kind in kinds)
