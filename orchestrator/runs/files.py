"""Defines the files and columns of a run's folder, and reads them."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from numpy.typing import NDArray

from orchestrator.runs.record import GROUP_LABELS, RunRecord, SplitRecord
from tasks.atomic import file_name
from tasks.errors import InputError, suggest
from tasks.metrics.observations import outcomes_name, read_outcome
from tasks.migration import switched_off_axes
from tasks.model.estimator import THRESHOLD
from tasks.study.axes import AXES, TUNABLE
from tasks.study.methods import options_of

RUN_VERSION = 1
METRICS_FILE = "metrics.parquet"
RECORD_FILE = "run.json"

_TYPES = {str: pl.String(), float: pl.Float64(), int: pl.Int64()}


def _axis_columns(kind: type) -> list[tuple[str, pl.DataType]]:
    return [(name, _TYPES[kind]) for name, axis in AXES.items() if axis.kind is kind]


NUMBERS = (*TUNABLE, THRESHOLD)  # the columns whose value may have been chosen on validation data
SCHEMA = pl.Schema(
    [(name, pl.String()) for name in ("experiment", "task", "model", "dataset")]
    + _axis_columns(str)
    + [(name, pl.String()) for name in ("world", "method", GROUP_LABELS, "metric", "cell")]
    + [(name, pl.Float64()) for name in ("value", "low", "high")]
    + [*_axis_columns(float), (THRESHOLD, pl.Float64()), *_axis_columns(int)]
)

# The columns that identify an evaluation.
KEY = ("cell", "task", "method", "world")
_ABOUT = {name: kind for name, kind in SCHEMA.items() if kind == pl.String and name != "metric"}
# The tables besides the metrics, each in `<name>.parquet`. A row starts with columns that describe its evaluation.
TABLES = {
    "curves": pl.Schema(_ABOUT | {"calibration": pl.String(), "seen": pl.Float64(), "unseen": pl.Float64()}),
    "radii": pl.Schema(_ABOUT | {"kind": pl.String(), "name": pl.String(), "radius": pl.Float64()}),
    "trials": pl.Schema(
        _ABOUT
        | {name: SCHEMA[name] for name in TUNABLE}
        | {"metric": pl.String(), "value": pl.Float64(), "chosen": pl.Boolean()}
    ),
    "options": pl.Schema(_ABOUT | {"option": pl.String(), "value": pl.Float64()}),  # only older runs have rows
    "outcomes": pl.Schema(_ABOUT | {"file": pl.String()}),
}
PICTURES = pl.Schema(
    dict.fromkeys(("dataset", "outcomes", "image", "attr", "obj", "predicted_attr", "predicted_obj"), pl.String())
    | {"lead": pl.Float64(), "jpeg": pl.Binary()}
)
TABLE_FILES = (*(f"{name}.parquet" for name in (*TABLES, "pictures")), METRICS_FILE)
SPLITS_FOLDER = "splits"
SOURCE_FOLDER = "source"  # the sweep file as it was written, and the source of its plug-ins
LOG_FILE = "plugins.log"
# The files in these two folders are named by a hash of their content, so they never change.
OUTCOMES_FOLDER = "outcomes"
LABELS_FOLDER = "labels"
_CONTENT_HASH = re.compile(r"[0-9a-f]{24}")
CONCEPTS = "orch.concepts"  # the Parquet metadata key under which a labels file lists its attributes and objects
VERSION_MARK = "orch.format_version"  # the Parquet metadata key that marks a table as written by orch


_NO_DATA = SplitRecord(benchmark=None, images={}, test_images="", lacking_attr=0, drawn_pairs=0, labels="")


@dataclass(frozen=True, repr=False)
class RunFiles:
    """What a run has stored: its `folder`, its `record` (the content of `run.json`), and its `metrics`."""

    folder: Path
    record: RunRecord
    metrics: pl.DataFrame

    def table(self, name: str) -> pl.DataFrame:
        """Read one of `TABLES` or `pictures`. Return an empty table if the file is missing or damaged."""
        if (schema := (known := TABLES | {"pictures": PICTURES}).get(name)) is None:
            raise InputError(f"a run has no table {name!r}. {suggest(name, [*known, 'groups'])}")
        try:
            return read_table(self.folder / f"{name}.parquet", schema)
        except (OSError, pl.exceptions.PolarsError):
            return pl.DataFrame(schema=schema)

    def data(self, model: str, dataset: str, split_seed: int | None = None) -> SplitRecord:
        """Return the record's description of a dataset as one model used it. It is blank if that was never read.

        `split_seed` chooses one of the dataset's repeated splits. By default, the first is described.
        """
        for entry in self.record["data"]:
            if (entry["model"], entry["dataset"]) == (model, dataset):
                return entry if split_seed is None else entry.get("splits", {}).get(str(split_seed), _NO_DATA)
        return _NO_DATA

    def outcome(self, file: str | None, name: str) -> NDArray[Any] | None:
        """Return the array `name` from a `file` listed in the table `outcomes`, or None if it cannot be read."""
        return read_outcome(self.folder / OUTCOMES_FOLDER / file_name(file), name) if file else None

    def test_images(
        self, model: str, dataset: str, split_seed: int | None = None
    ) -> tuple[pl.DataFrame, list[str], list[str]] | None:
        """Return the test images' labels and the lists of attribute and object names, or None if they cannot be read.

        The table has one row per test image, in the order of the outcome arrays. The names are in the order of the
        indices that those arrays use.
        """
        try:
            name = self.data(model, dataset, split_seed)["labels"]
            content = (self.folder / LABELS_FOLDER / file_name(name)).read_bytes()
            attrs, objs = json.loads(pl.read_parquet_metadata(io.BytesIO(content))[CONCEPTS])
            return pl.read_parquet(content), attrs, objs
        except (OSError, KeyError, pl.exceptions.PolarsError):
            return None

    def prune(self) -> None:
        """Delete the files of outcomes and labels that orch wrote and that the run no longer refers to."""
        splits = (split for entry in self.record["data"] for split in (entry, *entry.get("splits", {}).values()))
        named = {*self.table("outcomes")["file"], *(split["labels"] for split in splits)}
        for path in lasting_files(self.folder):
            if path.name not in named and (is_marked(path) or path.name == outcomes_name(path.read_bytes())):
                path.unlink(missing_ok=True)


def lasting_files(folder: Path) -> list[Path]:
    """Return a run's files of outcomes and labels, which are named by their content and so never change."""
    paths = [*folder.glob(f"{OUTCOMES_FOLDER}/*.npz"), *folder.glob(f"{LABELS_FOLDER}/*.parquet")]
    return [path for path in paths if _CONTENT_HASH.fullmatch(path.stem) and path.is_file()]


def is_marked(path: Path) -> bool:
    """Return whether a file is a table with orch's mark in its metadata. Another program drops the mark on saving."""
    try:
        with path.open("rb") as file:
            return VERSION_MARK in pl.read_parquet_metadata(file)
    except (OSError, pl.exceptions.PolarsError):
        return False


def require_room(folder: Path, splits: Iterable[str] = ()) -> None:
    """Raise `InputError` if writing a run to `folder` would replace a file that orch did not write.

    `splits` lists the split files that the run will write, as paths relative to the folder.
    """
    paths = [folder / name for name in (*TABLE_FILES, RECORD_FILE)]
    foreign = [path for name in splits if os.path.lexists(path := folder / name) and not is_marked(path)]
    if not any(map(is_marked, paths)) and not _is_record(folder / RECORD_FILE):
        foreign += filter(os.path.lexists, paths)
    if foreign:
        raise InputError(
            f"{foreign[0]}: the run would replace this file, which orch did not write. Move it, or change --results "
            "or the sweep's `name`."
        )


def _is_record(path: Path) -> bool:
    try:
        return {"format_version", "sweep", "cells"} <= json.loads(path.read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def run_files(folder: Path) -> dict[str, bytes]:
    """Return the content of a run's tables, splits, source, log and record, by path relative to the folder.

    The record comes last, because it must be written last. The `lasting_files` are not included.
    """
    paths = list(filter(is_marked, folder.glob(f"{SPLITS_FOLDER}/*.parquet")))
    paths += [path for path in folder.glob(f"{SOURCE_FOLDER}/**/*") if "__pycache__" not in path.parts]
    paths += [folder / name for name in (LOG_FILE, *TABLE_FILES, RECORD_FILE)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def read_table(path: Path, schema: pl.Schema, essential: Sequence[str] = ()) -> pl.DataFrame:
    """Read a table and cast it to `schema`. A column that the file lacks is null, unless it is `essential`.

    The columns of the options of users' methods follow. The casts repair a file that pandas has saved again: it stores
    an integer column with missing values as floats, and gives no type to a column of missing values.
    """
    frame = pl.read_parquet(path.read_bytes()).fill_nan(None)
    if "weighting" in frame.columns:
        is_fitted, axes = pl.col("weighting").is_not_null(), switched_off_axes(frame.columns)
        frame = frame.with_columns(pl.when(is_fitted).then(pl.lit(off)).alias(name) for name, off in axes.items())
    columns = (
        pl.col(name).cast(kind) if name in frame.columns or name in essential else pl.lit(None, kind).alias(name)
        for name, kind in schema.items()
    )
    return frame.select(*columns, *options_of(frame.columns))
