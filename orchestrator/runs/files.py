"""Defines the files and columns of a run's folder, and reads them, down to what each result predicted."""

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from orchestrator import events
from orchestrator.cache.keys import digest_of
from orchestrator.escaping import inert
from orchestrator.runs.record import GROUP_LABELS, RunRecord, SplitRecord
from tasks.atomic import file_name, write_file
from tasks.datasets.labels import PairGrid
from tasks.errors import InputError, counted, first_line, suggest
from tasks.metrics.observations import outcomes_name, read_outcome
from tasks.migration import switched_off_axes, upgraded_record
from tasks.model.estimator import THRESHOLD
from tasks.scoring.summary import NO_PAIR
from tasks.study.axes import AXES, TUNABLE
from tasks.study.methods import options_of
from tasks.study.tasks import TASKS

RUN_VERSION = 1
METRICS_FILE = "metrics.parquet"
RECORD_FILE = "run.json"
GROUPS_FILE = "groups.parquet"

_TYPES = {str: pl.String(), float: pl.Float64(), int: pl.Int64()}
_AXES_OF = {kind: [(name, _TYPES[kind]) for name, axis in AXES.items() if axis.kind is kind] for kind in _TYPES}
NUMBERS = (*TUNABLE, THRESHOLD)  # the columns whose value may have been chosen on validation data
SCHEMA = pl.Schema(
    [(name, pl.String()) for name in ("experiment", "task", "model", "dataset")]
    + _AXES_OF[str]
    + [(name, pl.String()) for name in ("world", "method", GROUP_LABELS, "metric", "cell")]
    + [(name, pl.Float64()) for name in ("value", "low", "high")]
    + [*_AXES_OF[float], (THRESHOLD, pl.Float64()), *_AXES_OF[int]]
)
# A table of metrics that lacks one of these columns is damaged.
_ESSENTIAL = ("experiment", "task", "model", "dataset", "world", "method", "metric", "cell", "value")

KEY = ("cell", "task", "method", "world")  # the columns that identify an evaluation
ABOUT = {name: kind for name, kind in SCHEMA.items() if kind == pl.String and name != "metric"}
# The tables besides the metrics, each in `<name>.parquet`.
TABLES = {
    "curves": pl.Schema(ABOUT | {"calibration": pl.String(), "seen": pl.Float64(), "unseen": pl.Float64()}),
    "radii": pl.Schema(ABOUT | {"kind": pl.String(), "name": pl.String(), "radius": pl.Float64()}),
    "trials": pl.Schema(
        ABOUT
        | {name: SCHEMA[name] for name in TUNABLE}
        | {"metric": pl.String(), "value": pl.Float64(), "chosen": pl.Boolean()}
    ),
    "options": pl.Schema(ABOUT | {"option": pl.String(), "value": pl.Float64()}),  # only older runs have rows
    "outcomes": pl.Schema(ABOUT | {"file": pl.String()}),
    "pictures": pl.Schema(
        dict.fromkeys(("dataset", "outcomes", "image", "attr", "obj", "predicted_attr", "predicted_obj"), pl.String())
        | {"lead": pl.Float64(), "jpeg": pl.Binary()}
    ),
}
_GROUP_KINDS = {"attr": ["attr"], "obj": ["obj"], "pair": ["attr", "obj", "seen"]}
_GROUP_SCHEMA = pl.Schema(
    {"kind": pl.String(), "attr": pl.String(), "obj": pl.String(), "seen": pl.Boolean(), "count": pl.Int64()}
    | dict.fromkeys(("accuracy", "attr_acc", "obj_acc", "calibrated_accuracy"), pl.Float64())
)
RESULT_TABLES = [name for name in TABLES if "cell" in TABLES[name]]  # those whose rows each belong to one evaluation
TABLE_FILES = (*(f"{name}.parquet" for name in TABLES), METRICS_FILE)
SPLITS_FOLDER = "splits"
SOURCE_FOLDER = "source"  # the sweep file as it was written, and the source of its plug-ins
LOG_FILE = "plugins.log"
# The files in these two folders are named by a hash of their content, so they never change.
OUTCOMES_FOLDER = "outcomes"
LABELS_FOLDER = "labels"
_CONTENT_HASH = re.compile(r"[0-9a-f]{24}")
CONCEPTS = "orch.concepts"  # the Parquet metadata key under which a labels file lists its attributes and objects
VERSION_MARK = "orch.format_version"  # the Parquet metadata key that marks a table as written by orch
_MADE_FROM = "orch.made_from"  # the Parquet metadata key of a hash of the results that `GROUPS_FILE` describes
_NO_DATA = SplitRecord(benchmark=None, images={}, test_images="", lacking_attr=0, drawn_pairs=0, labels="")


@dataclass(frozen=True, repr=False)
class Run:
    """A run as read from disk: its `folder`, its `record` (the content of `run.json`), and its `metrics`."""

    folder: Path
    record: RunRecord
    metrics: pl.DataFrame

    def __repr__(self) -> str:
        cells = self.record["cells"]
        names = {key: [str(cell.get(key)) for cell in cells] for key in ("experiment", "model", "dataset")}
        names["method"] = [method for cell in cells for method in cell["methods"]]
        size = (
            f"{counted(len({cell['cell'] for cell in cells}), 'cell')}, {counted(len(self.metrics), 'row')} of metrics"
        )
        lines = [f"Run {self.record['name']!r} in {self.folder}: {self.record['status']}, {size}"]
        lines += [f"  {key}s: {shorten(', '.join(dict.fromkeys(found)), 100)}" for key, found in names.items() if found]
        return "\n".join(map(inert, lines))

    def table(self, name: str) -> pl.DataFrame:
        """Read one of the run's tables, such as `curves` or `groups`. It is empty if its file is missing or damaged."""
        if name == "groups":
            return _read_groups(self)
        if name not in TABLES:
            raise InputError(f"a run has no table {name!r}. {suggest(name, [*TABLES, 'groups'])}")
        try:
            return read_table(self.folder / f"{name}.parquet", TABLES[name])
        except (OSError, pl.exceptions.PolarsError):
            return TABLES[name].to_frame()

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
        path = self.folder / LABELS_FOLDER / file_name(self.data(model, dataset, split_seed)["labels"])
        try:
            attrs, objs = json.loads(metadata_of(path)[CONCEPTS])
            return pl.read_parquet(path.read_bytes()), attrs, objs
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


def metadata_of(path: Path) -> dict[str, str]:
    """Return the metadata of a Parquet file. There is none if it cannot be read."""
    try:
        with path.open("rb") as file:
            return pl.read_parquet_metadata(file)
    except (OSError, pl.exceptions.PolarsError):
        return {}


def is_marked(path: Path) -> bool:
    """Return whether a file is a table with orch's mark in its metadata. Another program drops the mark on saving."""
    return VERSION_MARK in metadata_of(path)


def parquet(frame: pl.DataFrame, metadata: Mapping[str, str] | None = None) -> bytes:
    """Return a frame as the bytes of a Parquet file that carries orch's mark.

    The file is built in memory, because Polars would turn the OSError of a full disk into an error of its own.
    """
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata={VERSION_MARK: str(RUN_VERSION), **(metadata or {})})
    return buffer.getvalue()


def storable(name: str) -> str:
    """Return a name as valid UTF-8, escaping any undecodable bytes, which a file name may contain."""
    return name.encode(errors="backslashreplace").decode()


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


class NewerRunError(InputError):
    """The run was written by a later release, in a format that this one cannot read."""


def load_run(run: str | Path | None = None, *, results: str | Path = "results") -> Run:
    """Load a run by its folder or its sweep's name. By default, load the latest run under `results`.

    Raises:
        InputError: If there is no such run, or it is damaged or of a newer format.
    """
    results = Path(results).expanduser()
    records = {path.parent.name: path for path in sorted(results.glob(f"*/{RECORD_FILE}"))}
    if run is None:
        if (results / RECORD_FILE).is_file():
            return read_run(results)
        if not records:
            raise InputError(f"{results}: no runs here. Run `orch sweep` first, or point --results at their folder.")
        return read_run(max(records.values(), key=lambda path: path.stat().st_mtime_ns).parent)
    run, path = str(run), Path(run).expanduser()
    for folder in (path.parent if path.name in (METRICS_FILE, RECORD_FILE) else path, results / file_name(run)):
        if (folder / RECORD_FILE).is_file():
            return read_run(folder)
    hint = f" In {results}: {suggest(run, records)}" if records else ""
    raise InputError(f"{run}: this is no run's folder, as it has no {RECORD_FILE}.{hint}")


def read_run(folder: Path) -> Run:
    """Read a run.

    Raises:
        InputError: If a file is missing, damaged, or of a newer format.
    """
    path = folder / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > RUN_VERSION:
            raise NewerRunError(
                f"{path}: this run has format {record['format_version']}, and this orch reads up to {RUN_VERSION}. "
                "Upgrade orch."
            )
        TypeAdapter(RunRecord).validate_python(record := upgraded_record(record))
        path = folder / METRICS_FILE
        return Run(folder, cast(RunRecord, record), read_table(path, SCHEMA, _ESSENTIAL))
    except ValidationError as error:
        cause = "{}: {}".format(".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pl.exceptions.PolarsError) as error:
        cause = first_line(error)
    raise InputError(f"{path}: missing or damaged ({cause}). Run the sweep again; what is cached is not recomputed.")


def predictions(run: Run, **columns: Any) -> pl.DataFrame:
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


def predictions_of(run: Run, result: Mapping[str, Any], file: str | None) -> pl.DataFrame:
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


def has_bias(run: Run, file: str | None) -> bool:
    """Return whether a bias was chosen for the result whose outcomes are in `file`."""
    bias = run.outcome(file, "bias")
    return bias is not None and not np.isnan(bias)


def is_right(prefix: str, *kinds: str) -> pl.Expr:
    """Tell whether an image's `predicted` or `calibrated` labels of these `kinds` (`attr`, `obj`) are all right."""
    return pl.all_horizontal(pl.col(f"{prefix}_{kind}").eq_missing(pl.col(kind)) for kind in kinds)


def group_accuracies(run: Run, result: Mapping[str, Any], file: str | None) -> pl.DataFrame:
    """Return a row for each attribute, object and pair, for a result as `predictions_of` takes it.

    There are no rows if the run lacks the result's outcomes.
    """
    labels = ("attr", "obj") if TASKS[result["task"]].predicts_pairs else ("obj",)
    right = {"accuracy": is_right("predicted", *labels)} | {f"{k}_acc": is_right("predicted", k) for k in labels}
    if has_bias(run, file):
        right["calibrated_accuracy"] = is_right("calibrated", *labels)
    parts = [pl.LazyFrame(schema=_GROUP_SCHEMA)]
    with suppress(InputError):
        images = predictions_of(run, result, file).with_columns(**right).lazy()
        for kind, keys in _GROUP_KINDS.items():
            groups = images.group_by(keys).agg(pl.col(*right).sum() * 100 / pl.len(), count=pl.len().cast(pl.Int64))
            parts.append(groups.sort(keys).with_columns(kind=pl.lit(kind)))
    return pl.concat(parts, how="diagonal").collect()


def _read_groups(run: Run) -> pl.DataFrame:
    """Return a run's table of groups: from its file if that is up to date, and otherwise from its outcomes."""
    (results, digest), path = _results_with_outcomes(run), run.folder / GROUPS_FILE
    if metadata_of(path).get(_MADE_FROM) == digest:
        return pl.read_parquet(path.read_bytes())
    parts = [group_accuracies(run, result, result["file"]) for result in results.iter_rows(named=True)]
    owners = [number for number, part in enumerate(parts) for _ in range(len(part))]
    return results.drop("file").select(pl.all().gather(owners)).hstack(pl.concat([_GROUP_SCHEMA.to_frame(), *parts]))


def save_groups(run: Run) -> None:
    """Write a run's table of groups, unless the file is up to date or is the user's own."""
    (_, digest), path = _results_with_outcomes(run), run.folder / GROUPS_FILE
    if os.path.lexists(path) and not is_marked(path):
        events.warn(f"{path} is not orch's, so it stays as it is. In Python, `run.table(\"groups\")` gives orch's.")
    elif metadata_of(path).get(_MADE_FROM) != digest:
        write_file(path, parquet(_read_groups(run), {_MADE_FROM: digest}))


def discard_groups(folder: Path) -> None:
    """Delete the table of groups that orch wrote, as it would contradict the results that are about to change."""
    if is_marked(path := folder / GROUPS_FILE):
        path.unlink(missing_ok=True)


def _results_with_outcomes(run: Run) -> tuple[pl.DataFrame, str]:
    """Return a row for each result that has outcomes, with its settings and their `file`, and a hash of those rows."""
    place = ["experiment", *KEY]
    settings = run.metrics.drop("metric", "value", "low", "high").unique(place, maintain_order=True)
    files = run.table("outcomes").select(*place, "file")
    results = settings.join(files, on=place, nulls_equal=True, maintain_order="left")
    return results, digest_of([results.columns, results.rows()])
