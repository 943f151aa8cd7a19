"""Converts results into the tables of a run's folder, and recovers and protects those that the folder held before."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from orchestrator import events
from orchestrator.cache.keys import digest_bytes
from orchestrator.planning.plan import Subject
from orchestrator.planning.wording import option_word
from orchestrator.runs import files
from orchestrator.runs.files import ABOUT, CONCEPTS, KEY, SCHEMA, SPLITS_FOLDER, TABLES, Run, parquet, storable
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.atomic import file_name, staged, write_file
from tasks.datasets.labels import NO_SPLIT, SPLITS, Manifest
from tasks.errors import InputError
from tasks.metrics import Columns, Result
from tasks.migration import upgraded_origins
from tasks.study.methods import options_of

# The column values that describe an evaluation, and the evaluation's result.
Described = tuple[Mapping[str, Any], Result]
# The metadata key in metrics.parquet that records what produced each result's rows. It is stored there, and not in
# run.json, because one file can be replaced atomically and two cannot.
ORIGINS_MARK = "orch.origins"


def result_frames(results: Sequence[Described]) -> dict[str, pl.DataFrame]:
    """Return each of a run's tables of results by its name. The last is `metrics`, with a row for each metric."""

    def numbers(result: Result) -> Columns:
        bounds = [result.intervals.get(metric, (None, None)) for metric in result.metrics]
        table: Columns = {"metric": list(result.metrics), "value": list(result.metrics.values())}
        return table | {"low": [low for low, _ in bounds], "high": [high for _, high in bounds]}

    frames = {
        name: _frame([(about, each.tables[name]) for about, each in results if name in each.tables], TABLES[name])
        for name in files.RESULT_TABLES
    }
    return frames | {"metrics": _frame([({**about, **each.chosen}, numbers(each)) for about, each in results], SCHEMA)}


def split_frame(manifest: Manifest) -> pl.DataFrame:
    """Return a dataset's labels in the `table` dataset format, with the columns image, attr, obj and split.

    Images that are in no split are left out.
    """
    manifest = manifest.select(np.flatnonzero(manifest.labels.splits != NO_SPLIT).tolist())
    labels, (attrs, objs) = manifest.labels, manifest.labels.shape.split(manifest.labels.pairs)
    columns = (("attr", labels.attrs, attrs), ("obj", labels.objs, objs), ("split", SPLITS, labels.splits))
    named = {name: pl.Series(list(map(storable, names))).gather(rows) for name, names, rows in columns}
    return pl.DataFrame({"image": list(map(storable, manifest.images))} | named)


def labels_file(manifest: Manifest) -> bytes:
    """Return a Parquet file that lists a dataset's test images in order, with their labels and a `seen` column."""
    labels = manifest.labels
    seen = pl.Series("seen", labels.mask("train").ravel()[labels.pairs_of("test")])
    frame = split_frame(manifest.select(labels.rows("test").tolist())).drop("split").with_columns(seen)
    return parquet(frame, {CONCEPTS: json.dumps([list(map(storable, names)) for names in (labels.attrs, labels.objs)])})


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


def split_files(sources: Mapping[Subject, Source]) -> dict[str, bytes]:
    """Return the Parquet file of each split that orch made, by its path in the run's folder.

    If a model skips different images than the dataset's first model does, its split differs and gets a file of its own.
    """
    splits, firsts = dict[str, Manifest](), dict[str, Dataset]()
    for (model, _), source in sources.items():
        for dataset in (each for each in source.dataset.originals() if each.manifest.made_split):
            first = firsts.setdefault(dataset.name, dataset)
            stem = dataset.name if dataset.skipped.keys() == first.skipped.keys() else f"{dataset.name} for {model}"
            for seed, repeat in dataset.each_split.items():
                splits.setdefault(file_name(stem if seed is None else f"{stem}-seed{seed}"), repeat.manifest)
    return {f"{SPLITS_FOLDER}/{name}.parquet": parquet(split_frame(manifest)) for name, manifest in splits.items()}


class PreviousRun:
    """A snapshot of the run's folder, taken before this run writes to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files, self._lasting = files.run_files(folder), files.lasting_files(folder)
        # A table that another program has saved may hold the user's own work, such as a further column.
        self._is_edited = not all(files.is_marked(folder / name) for name in self._files if name.endswith(".parquet"))
        self.run: Run | None = None
        try:
            self.run = run = files.read_run(folder)
        except files.NewerRunError:
            raise
        except InputError:
            return
        self._tables = {name: run.table(name) for name in files.RESULT_TABLES}
        self._origins = json.loads(files.metadata_of(folder / files.METRICS_FILE).get(ORIGINS_MARK, "{}"))
        for name, digest in run.record["source"]["digests"].items() if "source" in run.record else ():
            content = self._files.get(f"{files.SOURCE_FOLDER}/{name}")
            self._is_edited |= content is not None and digest_bytes(content) != digest

    @cached_property
    def results(self) -> dict[tuple[Any, ...], dict[Any, tuple[Result, list[str]]]]:
        """The earlier results by their `KEY` and then by their experiment, each with its origin.

        An origin is two hashes: one of what the sweep file says, and the result's cache key if that was known.
        """
        if self.run is None:
            return {}
        place, found = ["experiment", *KEY], defaultdict[tuple[Any, ...], Any](dict)
        origins = upgraded_origins(self._origins, self.run.record["cells"])
        tables = {name: frame.partition_by(place, as_dict=True) for name, frame in self._tables.items()}
        for key, rows in self.run.metrics.partition_by(place, as_dict=True).items():
            first = rows.select(*files.NUMBERS, *options_of(rows.columns)).row(0, named=True)
            chosen = {name: value for name, value in first.items() if value is not None}
            intervals = {metric: ends for metric, *ends in rows.select("metric", "low", "high").drop_nulls().rows()}
            own = {name: by[key].drop(*ABOUT).to_dict(as_series=False) for name, by in tables.items() if key in by}
            if origin := origins.get(json.dumps(key)):
                found[key[1:]][key[0]] = Result(dict(rows["metric", "value"].rows()), own, chosen, intervals), origin
        return found

    def protect(self, rows: pl.DataFrame) -> None:
        """Back up the earlier files, once, if writing the metrics `rows` would lose a result or a user's edit."""
        lost = self.run.metrics.join(rows, on=SCHEMA.names(), how="anti", nulls_equal=True) if self.run else None
        if not self._files or (lost is not None and lost.is_empty() and not self._is_edited):
            return
        copy = self._folder / "earlier" / datetime.now(UTC).strftime("%Y-%m-%dT%H%M%S.%fZ")
        with staged(copy) as partial:
            for path in filter(Path.is_file, self._lasting):
                write_file(partial / path.relative_to(self._folder), path.read_bytes())
            for name, content in self._files.items():
                write_file(partial / name, content)
        self._files = {}
        events.note(f"Earlier results that this run replaces are kept in {copy}")
