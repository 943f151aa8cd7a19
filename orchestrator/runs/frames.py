"""Converts results into the tables of a run's folder, and those tables back into results."""

import io
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from orchestrator.planning.plan import Subject
from orchestrator.planning.wording import option_word
from orchestrator.runs.files import CONCEPTS, KEY, NUMBERS, RUN_VERSION, SCHEMA, SPLITS_FOLDER, TABLES, VERSION_MARK
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.atomic import file_name
from tasks.datasets.labels import NO_SPLIT, SPLITS
from tasks.datasets.manifest import Manifest
from tasks.metrics import Columns, Result
from tasks.study.methods import options_of

# The column values that describe an evaluation, and the evaluation's result.
Described = tuple[Mapping[str, Any], Result]


def metrics_frame(results: Sequence[Described]) -> pl.DataFrame:
    """Return the table for `metrics.parquet`, with one row for each metric of each result."""

    def numbers(result: Result) -> Columns:
        bounds = [result.intervals.get(metric, (None, None)) for metric in result.metrics]
        table: Columns = {"metric": list(result.metrics), "value": list(result.metrics.values())}
        return table | {"low": [low for low, _ in bounds], "high": [high for _, high in bounds]}

    return _frame([({**about, **result.chosen}, numbers(result)) for about, result in results], SCHEMA)


def table_frame(name: str, results: Sequence[Described]) -> pl.DataFrame:
    """Stack the table called `name` from every result that has one."""
    return _frame([(about, result.tables[name]) for about, result in results if name in result.tables], TABLES[name])


def results_of(metrics: pl.DataFrame, tables: Mapping[str, pl.DataFrame]) -> dict[tuple[Any, ...], Result]:
    """Rebuild the results from a run's tables. Each is keyed by its experiment followed by its `KEY` columns."""

    def parts(frame: pl.DataFrame) -> dict[tuple[Any, ...], pl.DataFrame]:
        return frame.partition_by("experiment", *KEY, as_dict=True)

    results = {}
    for key, rows in parts(metrics).items():
        numbers = {name: rows[name][0] for name in (*NUMBERS, *options_of(rows.columns)) if rows[name][0] is not None}
        intervals = {metric: bounds for metric, *bounds in rows.select("metric", "low", "high").drop_nulls().rows()}
        results[key] = Result(dict(rows.select("metric", "value").rows()), {}, numbers, intervals)
    for name, frame in tables.items():
        measured = frame.columns[frame.columns.index("cell") + 1 :]
        for key, rows in parts(frame).items():
            if key in results:
                results[key].tables[name] = rows.select(measured).to_dict(as_series=False)
    return results


def split_frame(manifest: Manifest) -> pl.DataFrame:
    """Return a dataset's labels in the `table` dataset format, with the columns image, attr, obj and split.

    Images that are in no split are left out.
    """
    manifest = manifest.select(np.flatnonzero(manifest.labels.splits != NO_SPLIT).tolist())
    labels, (attrs, objs) = manifest.labels, manifest.labels.concept_numbers()
    columns: dict[str, Any] = {
        "attr": (labels.attrs, attrs),
        "obj": (labels.objs, objs),
        "split": (SPLITS, labels.splits),
    }
    named = {name: pl.Series(list(map(storable, names))).gather(rows) for name, (names, rows) in columns.items()}
    return pl.DataFrame({"image": list(map(storable, manifest.images))} | named)


def labels_file(manifest: Manifest) -> bytes:
    """Return a Parquet file that lists a dataset's test images in order, with their labels and a `seen` column."""
    labels = manifest.labels
    seen = pl.Series("seen", labels.mask("train").ravel()[labels.pairs_of("test")])
    frame = split_frame(manifest.select(labels.rows("test").tolist())).drop("split").with_columns(seen)
    return parquet(frame, {CONCEPTS: json.dumps([list(map(storable, names)) for names in (labels.attrs, labels.objs)])})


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


def _frame(parts: Sequence[tuple[Mapping[str, Any], Columns]], schema: pl.Schema) -> pl.DataFrame:
    """Stack (description, table) parts into one frame. A column that a table lacks is filled from its description."""
    sizes = [len(next(iter(table.values()))) for _, table in parts]
    owners, in_tables = np.repeat(np.arange(len(parts)), sizes), {name for _, table in parts for name in table}

    options = {name for about, _ in parts for name in options_of(about)} if "metric" in schema else ()

    def column(name: str, kind: pl.DataType | None) -> pl.Series:
        if name not in in_tables:
            return _series(name, [about.get(name) for about, _ in parts], kind).gather(owners)
        filled = (table.get(name, [about.get(name)] * size) for (about, table), size in zip(parts, sizes, strict=True))
        return _series(name, list(chain.from_iterable(filled)), kind)

    columns = [column(name, kind) for name, kind in schema.items()]
    return pl.DataFrame([*columns, *(column(name, None) for name in sorted(options))])


def _series(name: str, values: list[Any], kind: pl.DataType | None) -> pl.Series:
    """Return a column. Without a `kind`, it has that of its values, or is text if they are of several kinds."""
    kinds = {type(value) for value in values} - {type(None)}
    if kind is None and len(kinds) > 1 and kinds != {int, float}:
        values = [None if value is None else option_word({name: value}, name) for value in values]
    return pl.Series(name, values, kind or (pl.Float64 if kinds in ({int, float}, set()) else None))


def split_files(sources: Mapping[Subject, Source]) -> dict[str, pl.DataFrame]:
    """Return the table of each split that orch made, by its path in the run's folder.

    If a model skips different images than the dataset's first model does, its split differs and gets a file of its own.
    """
    files, firsts = {}, dict[str, Dataset]()
    for model, dataset in (
        (subject[0], part) for subject, source in sources.items() for part in source.dataset.originals()
    ):
        if dataset.manifest.made_split:
            first = firsts.setdefault(name := dataset.name, dataset)
            stem = name if dataset.skipped.keys() == first.skipped.keys() else f"{name} for {model}"
            for seed, repeat in dataset.each_split().items():
                path = f"{SPLITS_FOLDER}/{file_name(stem if seed is None else f'{stem}-seed{seed}')}.parquet"
                if path not in files:
                    files[path] = split_frame(repeat.manifest)
    return files
