"""Reads what a run's folder held before this run, so that running again never destroys a result."""

import io
import json
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator.cache.keys import digest_bytes
from orchestrator.runs.files import METRICS_FILE, SCHEMA, SOURCE_FOLDER, TABLES, is_marked, lasting_files, run_files
from orchestrator.runs.folder import NewerRunError, read_run
from orchestrator.runs.frames import results_of
from orchestrator.runs.record import RunRecord
from tasks.atomic import staged, write_file
from tasks.errors import InputError
from tasks.metrics import Result
from tasks.migration import upgraded_origins
from tasks.study.settings import Evaluation

# The metadata key in metrics.parquet that records what produced each result's rows. It is stored there, and not in
# run.json, because one file can be replaced atomically and two cannot.
ORIGINS_MARK = "orch.origins"


class PreviousRun:
    """A snapshot of the run's folder, taken before this run writes to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files, self._lasting = run_files(folder), lasting_files(folder)
        # A table that another program has saved may hold the user's own work, such as a further column.
        self._is_edited = not all(is_marked(folder / name) for name in self._files if name.endswith(".parquet"))
        self._rows: pl.DataFrame | None = None
        self._tables: dict[str, pl.DataFrame] = {}
        self._origins: dict[str, list[str]] = {}
        self.record: RunRecord | None = None
        try:
            run = read_run(folder)
        except NewerRunError:
            raise
        except InputError:
            return
        self._rows, self._tables, self.record = run.metrics, {name: run.table(name) for name in TABLES}, run.record
        self._origins = json.loads(
            pl.read_parquet_metadata(io.BytesIO(self._files[METRICS_FILE])).get(ORIGINS_MARK, "{}")
        )
        for name, digest in run.record["source"]["digests"].items() if "source" in run.record else ():
            content = self._files.get(f"{SOURCE_FOLDER}/{name}")
            self._is_edited |= content is not None and digest_bytes(content) != digest

    def results(self, cell: str, evaluation: Evaluation) -> list[tuple[Result, list[str]]]:
        """Return the earlier results of an evaluation, one for each experiment that had it, each with its origin.

        An origin is two hashes: one of what the sweep file says, and the result's cache key if that was known.
        """
        return self._results.get((cell, evaluation.task, evaluation.method, evaluation.world), [])

    @cached_property
    def _results(self) -> dict[tuple[Any, ...], list[tuple[Result, list[str]]]]:
        found: dict[tuple[Any, ...], list[tuple[Result, list[str]]]] = {}
        origins = upgraded_origins(self._origins, self.record["cells"] if self.record else [])
        for key, result in () if self._rows is None else results_of(self._rows, self._tables).items():
            if origin := origins.get(json.dumps(key)):
                found.setdefault(key[1:], []).append((result, origin))
        return found

    def protect(self, rows: pl.DataFrame) -> Path | None:
        """Back up the earlier files if writing the metrics `rows` would lose a result or a user's edit.

        Return the backup's folder, or None if no backup was made. A run makes at most one backup.
        """
        if not self._files:
            return None
        lost = None if self._rows is None else self._rows.join(rows, on=SCHEMA.names(), how="anti", nulls_equal=True)
        if lost is not None and lost.is_empty() and not self._is_edited:
            return None
        copy = self._folder / "earlier" / datetime.now(UTC).strftime("%Y-%m-%dT%H%M%S.%fZ")
        with staged(copy) as partial:
            for path in filter(Path.is_file, self._lasting):
                write_file(partial / path.relative_to(self._folder), path.read_bytes())
            for name, content in self._files.items():
                write_file(partial / name, content)
        self._files = {}
        return copy
