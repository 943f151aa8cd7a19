"""From results to the tables of a run's folder, and back."""

import io
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from orchestrator.runs.folder import CONCEPTS, KEY, NUMBERS, RUN_VERSION, SCHEMA, TABLES, VERSION_MARK
from tasks.datasets.base import Manifest
from tasks.datasets.labels import SPLITS
from tasks.metrics import Columns, Result

# What tells an evaluation, by column, and its result.
Described = tuple[Mapping[str, Any], Result]


def metrics_frame(results: Sequence[Described]) -> pl.DataFrame:
    """One row for each number."""

    def numbers(result: Result) -> Columns:
        bounds = [result.intervals.get(metric, (None, None)) for metric in result.metrics]
        table: Columns = {"metric": list(result.metrics), "value": list(result.metrics.values())}
        return table | {"low": [low for low, _ in bounds], "high": [high for _, high in bounds]}

    return _frame([({**about, **result.chosen}, numbers(result)) for about, result in results], SCHEMA)


def table_frame(name: str, results: Sequence[Described]) -> pl.DataFrame:
    """The rows of all results' tables of that name."""
    return _frame([(about, result.tables[name]) for about, result in results if name in result.tables], TABLES[name])


def results_of(metrics: pl.DataFrame, tables: Mapping[str, pl.DataFrame]) -> dict[tuple[Any, ...], Result]:
    """The results that made these frames, by their experiment and `KEY`."""

    def parts(frame: pl.DataFrame) -> dict[tuple[Any, ...], pl.DataFrame]:
        return frame.partition_by("experiment", *KEY, as_dict=True)

    results = {}
    for key, rows in parts(metrics).items():
        numbers = {name: rows[name][0] for name in NUMBERS if rows[name][0] is not None}
        intervals = {metric: bounds for metric, *bounds in rows.select("metric", "low", "high").drop_nulls().rows()}
        results[key] = Result(dict(rows.select("metric", "value").rows()), {}, numbers, intervals)
    for name, frame in tables.items():
        own = frame.columns[frame.columns.index("cell") + 1 :]
        for key, rows in parts(frame).items():
            if key in results:
                results[key].tables[name] = rows.select(own).to_dict(as_series=False)
    return results


def split_frame(manifest: Manifest) -> pl.DataFrame:
    """A dataset's labels in the `table` format."""
    labels, (attrs, objs) = manifest.labels, np.divmod(manifest.labels.pairs, manifest.labels.shape[1])
    columns = {"attr": (labels.attrs, attrs), "obj": (labels.objs, objs), "split": (SPLITS, labels.splits)}
    named = {name: pl.Series(list(map(storable, names))).gather(numbers) for name, (names, numbers) in columns.items()}
    return pl.DataFrame({"image": list(map(storable, manifest.images))} | named)


def labels_file(manifest: Manifest) -> bytes:
    """A dataset's test images in order, with their labels and whether their pair is seen."""
    labels = manifest.labels
    seen = pl.Series("seen", labels.mask("train").ravel()[labels.pairs_of("test")])
    frame = split_frame(manifest.select(labels.rows("test").tolist())).drop("split").with_columns(seen)
    return parquet(frame, {CONCEPTS: json.dumps([list(map(storable, names)) for names in (labels.attrs, labels.objs)])})


def parquet(frame: pl.DataFrame, metadata: Mapping[str, str] | None = None) -> bytes:
    """A frame's file. It is made in memory, as Polars would turn a full disk's OSError into an error of its own."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata={VERSION_MARK: str(RUN_VERSION), **(metadata or {})})
    return buffer.getvalue()


def storable(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return name.encode(errors="backslashreplace").decode()


def _frame(parts: Sequence[tuple[Mapping[str, Any], Columns]], schema: pl.Schema) -> pl.DataFrame:
    """Stack the parts' tables. A column that a table lacks repeats the value that the part's description has for it."""
    sizes = [len(next(iter(table.values()))) for _, table in parts]
    owners, in_tables = np.repeat(np.arange(len(parts)), sizes), {name for _, table in parts for name in table}

    def column(name: str, kind: pl.DataType) -> pl.Series:
        if name not in in_tables:
            return pl.Series(name, [about.get(name) for about, _ in parts], kind).gather(owners)
        filled = (table.get(name, [about.get(name)] * size) for (about, table), size in zip(parts, sizes, strict=True))
        return pl.Series(name, list(chain.from_iterable(filled)), kind)

    return pl.DataFrame([column(name, kind) for name, kind in schema.items()])
