"""What a result predicted: for each test image, and as the accuracy on each attribute, object and pair.

It is worked out from the run's outcomes and labels, so a run that lacks the file has the table too.
"""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from orchestrator import events
from orchestrator.cache.keys import digest_of
from orchestrator.runs.files import KEY, RunFiles, is_marked
from orchestrator.runs.frames import parquet
from tasks.atomic import write_file
from tasks.datasets.labels import PairGrid
from tasks.errors import InputError, suggest
from tasks.scoring.summary import NO_PAIR
from tasks.study.axes import AXES
from tasks.study.tasks import TASKS

GROUPS_FILE = "groups.parquet"

_KINDS = {"attr": ["attr"], "obj": ["obj"], "pair": ["attr", "obj", "seen"]}
_COLUMNS = pl.Schema(
    {"kind": pl.String(), "attr": pl.String(), "obj": pl.String(), "seen": pl.Boolean(), "count": pl.Int64()}
    | dict.fromkeys(("accuracy", "attr_acc", "obj_acc", "calibrated_accuracy"), pl.Float64())
)
_MADE_FROM = "orch.made_from"  # the Parquet metadata key of a hash of the results that the file describes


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


def group_accuracies(run: RunFiles, result: Mapping[str, Any], file: str | None) -> pl.DataFrame:
    """Return a row for each attribute, object and pair, for a result as `predictions_of` takes it.

    There are no rows if the run lacks the result's outcomes.
    """
    labels = ("attr", "obj") if TASKS[result["task"]].predicts_pairs else ("obj",)
    right = {"accuracy": is_right("predicted", *labels)} | {f"{k}_acc": is_right("predicted", k) for k in labels}
    if has_bias(run, file):
        right["calibrated_accuracy"] = is_right("calibrated", *labels)
    parts = [pl.LazyFrame(schema=_COLUMNS)]
    with suppress(InputError):
        images = predictions_of(run, result, file).with_columns(**right).lazy()
        for kind, keys in _KINDS.items():
            groups = images.group_by(keys).agg(pl.col(*right).sum() * 100 / pl.len(), count=pl.len().cast(pl.Int64))
            parts.append(groups.sort(keys).with_columns(kind=pl.lit(kind)))
    return pl.concat(parts, how="diagonal").collect()


def read_groups(run: RunFiles) -> pl.DataFrame:
    """Return a run's table of groups, from its file if that is up to date."""
    results, path = _results(run), run.folder / GROUPS_FILE
    if _is_current(path, results):
        return pl.read_parquet(path.read_bytes())
    parts = [group_accuracies(run, result, result["file"]) for result in results.iter_rows(named=True)]
    owners = [number for number, part in enumerate(parts) for _ in range(len(part))]
    return results.drop("file").select(pl.all().gather(owners)).hstack(pl.concat([_COLUMNS.to_frame(), *parts]))


def save_groups(run: RunFiles) -> None:
    """Write a run's table of groups, unless the file is up to date or is the user's own."""
    results, path = _results(run), run.folder / GROUPS_FILE
    if os.path.lexists(path) and not is_marked(path):
        events.warn(f"{path} is not orch's, so it stays as it is. In Python, `run.table(\"groups\")` gives orch's.")
    elif not _is_current(path, results):
        write_file(path, parquet(read_groups(run), {_MADE_FROM: _digest(results)}))


def discard_groups(folder: Path) -> None:
    """Delete the table of groups that orch wrote, as it would contradict the results that are about to change."""
    if is_marked(path := folder / GROUPS_FILE):
        path.unlink(missing_ok=True)


def _results(run: RunFiles) -> pl.DataFrame:
    """Return a row for each result that has outcomes, with its settings and the `file` of those outcomes."""
    place = ["experiment", *KEY]
    settings = run.metrics.drop("metric", "value", "low", "high").unique(place, maintain_order=True)
    files = run.table("outcomes").select(*place, "file")
    return settings.join(files, on=place, nulls_equal=True, maintain_order="left")


def _digest(results: pl.DataFrame) -> str:
    return digest_of([results.columns, results.rows()])


def _is_current(path: Path, results: pl.DataFrame) -> bool:
    metadata = pl.read_parquet_metadata(io.BytesIO(path.read_bytes())) if is_marked(path) else {}
    return metadata.get(_MADE_FROM) == _digest(results)
