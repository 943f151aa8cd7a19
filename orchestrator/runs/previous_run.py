"""What a run's folder held before this run, so that running again never destroys a result."""

import json
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator.runs.folder import (
    METRICS_FILE,
    SCHEMA,
    TABLES,
    NewerRunError,
    is_marked,
    lasting_files,
    read_run,
    run_files,
)
from orchestrator.runs.frames import results_of
from tasks.atomic import write_file
from tasks.errors import InputError
from tasks.metrics import Result
from tasks.study.settings import Evaluation

# The entry of the Parquet file's own metadata that says what produced each cell's rows. It lies there, rather than
# in run.json, because one file is replaced in one step and two are not.
ORIGINS_MARK = "orch.origins"


class PreviousRun:
    """The folder's files as this run found them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files, self._lasting = run_files(folder), lasting_files(folder)
        # A table that another program has saved may hold the user's own work, such as a further column.
        self._is_edited = not all(is_marked(folder / name) for name in self._files if name.endswith(".parquet"))
        self._rows: pl.DataFrame | None = None
        self._tables: dict[str, pl.DataFrame] = {}
        self._origins: dict[str, list[str]] = {}
        self.record: dict[str, Any] = {}
        try:
            run = read_run(folder)
        except NewerRunError:
            raise
        except InputError:
            return
        self._rows, self._tables, self.record = run.metrics, {name: run.table(name) for name in TABLES}, run.record
        self._origins = json.loads(pl.read_parquet_metadata(self._files[METRICS_FILE]).get(ORIGINS_MARK, "{}"))

    def origin(self, cell: str) -> list[str] | None:
        """The hashes of the sweep's entries, and of the vectors and formulas, behind a cell's rows."""
        return self._origins.get(cell)

    def result(self, experiment: str, cell: str, evaluation: Evaluation) -> Result | None:
        """What the files hold of one evaluation; if they can, for that experiment, whose `top_k` may be its own."""
        found = self._results.get((cell, evaluation.task, evaluation.method, evaluation.world), {})
        return found.get(experiment) or next(iter(found.values()), None)

    @cached_property
    def _results(self) -> dict[tuple[Any, ...], dict[str, Result]]:
        found: dict[tuple[Any, ...], dict[str, Result]] = {}
        for (experiment, *key), result in () if self._rows is None else results_of(self._rows, self._tables).items():
            found.setdefault(tuple(key), {})[experiment] = result
        return found

    def protect(self, rows: pl.DataFrame) -> Path | None:
        """Copy the files aside, once, if writing `rows` would lose or change any of theirs. Returns where."""
        if not self._files:
            return None
        lost = None if self._rows is None else self._rows.join(rows, on=SCHEMA.names(), how="anti", nulls_equal=True)
        if lost is not None and lost.is_empty() and not self._is_edited:
            return None
        copy = self._folder / "earlier" / datetime.now(UTC).strftime("%Y-%m-%dT%H%M%S.%fZ")
        for path in filter(Path.is_file, self._lasting):
            write_file(copy / path.relative_to(self._folder), path.read_bytes())
        for name, content in self._files.items():
            write_file(copy / name, content)
        self._files = {}
        return copy
