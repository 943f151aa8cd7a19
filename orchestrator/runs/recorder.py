"""Gathering a run's results, and writing its folder."""

import json
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, cast

from orchestrator import events
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.planning.plan import Cell, Plan, PlanEntry, Subject, WorkUnit
from orchestrator.runs.files import (
    KEY,
    LABELS_FOLDER,
    LOG_FILE,
    METRICS_FILE,
    OUTCOMES_FOLDER,
    RECORD_FILE,
    RUN_VERSION,
    SOURCE_FOLDER,
    TABLES,
    require_room,
)
from orchestrator.runs.frames import Described, labels_file, metrics_frame, parquet, split_files, table_frame
from orchestrator.runs.previous_run import ORIGINS_MARK, PreviousRun
from orchestrator.runs.record import (
    GROUP_LABELS,
    CellRecord,
    RunRecord,
    RunStatus,
    driver_hardware,
    group_labels,
    versions,
)
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import file_name, write_file
from tasks.errors import describe_error
from tasks.metrics import Result
from tasks.migration import is_earlier_origin_current
from tasks.study.methods import options_of
from tasks.study.settings import SHARED_FORMULA_VERSION, Evaluation

_SAVE_SECONDS = 3.0


@dataclass(frozen=True)
class Failure:
    """The error message and the traceback of a cell that failed."""

    error: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Build a failure from an exception, unwrapping it if Ray passed it on from a worker."""
        cause = getattr(error, "cause", None) or error
        trace = getattr(error, "traceback_str", None) or "".join(traceback.format_exception(error))
        return cls(describe_error(cause), trace)


class Recorder:
    """Holds the state of every cell in the plan, whether or not this run computes it, and writes the run's folder.

    A cell that this run leaves without a result keeps its earlier rows, unless they are known to be out of date.

    Attributes:
        failures: The failure of each failed cell, by cell id.
        warnings: The warnings about the data that the user was shown.
        hardware: A description of the driver's machine, and of Ray's resources if Ray was started.
        embedding: The images and prompts that this run embedded, by model and dataset.
    """

    def __init__(self, folder: Path, sweep: Sweep, plan: Plan, sources: Mapping[Subject, Source]) -> None:
        self.folder, self._sweep, self._plan, self._sources = folder, sweep, plan, sources
        self.failures: dict[str, Failure] = {}
        self.warnings: list[str] = []
        self.hardware: dict[str, Any] = {"driver": driver_hardware()}
        self.embedding: list[dict[str, Any]] = []
        self._previous = PreviousRun(folder)
        self._cells = {entry.cell.id: entry.cell for entry in plan.entries}
        self._origin, self._source_files = cache(self._origin_of), _source_files(sweep, sources.values())
        self._results: dict[tuple[str, Evaluation], Result] = {}
        self._seconds: dict[str, float] = {}
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._due, self._versions = 0.0, versions()
        self._unsaved_splits = self._splits = split_files(sources)
        require_room(folder, self._splits)
        datasets = dict.fromkeys(each for source in sources.values() for each in source.dataset.each_split().values())
        self._labels = {
            f"{LABELS_FOLDER}/{each.description['labels']}": labels_file(each.manifest) for each in datasets
        }
        for name, content in self._labels.items():
            self._write_if_changed(name, content)

    @property
    def computed(self) -> int:
        """How many cells this run has computed."""
        return len(self._seconds)

    def add(self, cell: Cell, results: Mapping[Evaluation, Result], *, seconds: float | None = None) -> None:
        """Record a cell's results. `seconds` is the time they took to compute, or None if they came from the cache."""
        for evaluation, result in results.items():
            if result.outcomes:
                self._write_if_changed(_outcomes_file(result), result.outcomes)
            self._results[cell.id, evaluation] = replace(result, outcomes=b"")
        if seconds is not None:
            self._seconds[cell.id] = seconds

    def restore(self, cell: Cell, evaluation: Evaluation, read: Callable[[], Result | None]) -> None:
        """Rewrite a result's outcomes file if it was deleted during the run and `read` can still supply the result."""
        result = self._results.get((cell.id, evaluation))
        is_lost = result and "outcomes" in result.tables and not (self.folder / _outcomes_file(result)).is_file()
        if is_lost and (whole := read()):
            self._write_if_changed(_outcomes_file(whole), whole.outcomes)

    def log(self, label: str, printed: str) -> None:
        """Add what a cell's plug-ins printed to the run's log."""
        if printed:
            with (self.folder / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"== {label}, in the run of {self._started:%Y-%m-%d %H:%M:%S} UTC\n{printed.rstrip()}\n")

    def fail(self, cells: Iterable[Cell], error: BaseException) -> None:
        """Record that these cells failed with one error, and warn unless that error has already been reported."""
        failure, failed = Failure.of(error), list(cells)
        if failure.error not in {known.error for known in self.failures.values()}:
            more = f" and {len(failed) - 1:,} more" if len(failed) > 1 else ""
            events.warn(f"{failed[0].label}{more}: {failure.error}", kind="failed")
        self.log(failed[0].label, "".join(getattr(getattr(error, "cause", error), "__notes__", ())))
        self.failures |= dict.fromkeys((cell.id for cell in failed), failure)

    def save_if_due(self) -> None:
        """Save the unfinished run if a save is due. Saves are spaced so that they take at most about 5% of the time."""
        if time.monotonic() >= self._due:
            self.save("running")

    def save(self, status: RunStatus) -> None:
        """Write the run's folder, with `status` as the run's status in `run.json`."""
        began = time.monotonic()
        found: list[Described] = []
        cells, origins = [], {}
        options = dict.fromkeys(name for cell in self._cells.values() for name in options_of(cell.settings))
        for entry in self._plan.entries:
            results, described = self._gather(entry), options | entry.describe()
            for evaluation, (result, origin) in results.items():
                found.append((about := described | vars(evaluation), result))
                origins[json.dumps([about[name] for name in ("experiment", *KEY)])] = origin
            cells.append(cast(CellRecord, described | self._status(entry, len(results))))
        record = self._record(status, cells)
        found = [({**about, GROUP_LABELS: group_labels(record, about)}, result) for about, result in found]
        metrics = metrics_frame(found)
        if copy := self._previous.protect(metrics):
            events.note(f"Earlier results that this run replaces are kept in {copy}")
        if not all((self.folder / name).is_file() for name in self._labels):  # the folder was deleted during the run
            self._unsaved_splits = self._splits
            for name, content in self._labels.items():
                self._write_if_changed(name, content)
        for name, content in self._source_files.items():
            self._write_if_changed(f"{SOURCE_FOLDER}/{name}", content)
        frames = self._unsaved_splits | {f"{name}.parquet": table_frame(name, found) for name in TABLES}
        for name, frame in frames.items():
            write_file(self.folder / name, parquet(frame))
        self._unsaved_splits = {}
        write_file(self.folder / METRICS_FILE, parquet(metrics, {ORIGINS_MARK: json.dumps(origins)}))
        write_file(self.folder / RECORD_FILE, json.dumps(record, indent=1).encode())
        self._due = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - began))

    def _write_if_changed(self, name: str, content: bytes) -> None:
        if not (path := self.folder / name).is_file() or path.read_bytes() != content:
            write_file(path, content)

    def _by_subject(self, key: Literal["weights", "data", "inputs"], describe: Callable[[Source], Any]) -> list[Any]:
        """Return the record's list `key`, with an entry per subject. A subject with no source keeps its old entry."""
        earlier = self._previous.record[key] if self._previous.record else []
        entries: dict[Subject, Any] = {(entry["model"], entry["dataset"]): entry for entry in earlier}
        entries |= {s: {"model": s[0], "dataset": s[1], **describe(source)} for s, source in self._sources.items()}
        return [entries[s] for s in dict.fromkeys(cell.subject for cell in self._cells.values()) if s in entries]

    def _origin_of(self, cell_id: str, evaluation: Evaluation) -> list[str]:
        """Return two hashes: of what the sweep says of a result, and its cache key, which is empty without a source."""
        cell = self._cells[cell_id]
        specs = [self._sweep.models[cell.model], *self._sweep.datasets_behind(cell.dataset).values()]
        said: list[Any] = [spec.definition() for spec in specs]
        for source in islice(self._sources.values(), 1):  # every source has the code of all plug-ins
            if codes := source.code_of(WorkUnit(cell, (evaluation,))):
                said += [evaluation.definition, *(code.digest for code in codes)]
        own = self._sources.get(cell.subject)
        return [digest_of(said), own.result_key(cell, evaluation)[:32] if own else ""]

    def _gather(self, entry: PlanEntry) -> dict[Evaluation, tuple[Result, list[str]]]:
        """Return a plan entry's results, each with its origin. Where this run has none, an earlier one may be kept."""
        results = {}
        for evaluation in entry.evaluations:
            origin = self._origin(entry.cell.id, evaluation)
            if (entry.cell.id, evaluation) in self._results:
                results[evaluation] = self._results[entry.cell.id, evaluation], origin
                continue
            for result, earlier in self._previous.results(entry.cell.id, evaluation):
                if self._is_current(earlier, entry.cell, evaluation):
                    results[evaluation] = result, origin if origin[1] else earlier
        return results

    def _is_current(self, earlier: list[str], cell: Cell, evaluation: Evaluation) -> bool:
        """Compare an earlier result's origin by its cache key where that is known, and otherwise by the sweep file."""
        said, key = self._origin(cell.id, evaluation)
        if not key or len(earlier[1]) == len(key):
            return earlier[1] == key if key else earlier[0] == said
        source = self._sources[cell.subject]
        vectors, dependencies = (
            digest_of([SHARED_FORMULA_VERSION, source.key]),
            source.dependencies(WorkUnit(cell, (evaluation,))),
        )
        return is_earlier_origin_current(earlier[1], vectors, dependencies)

    def _status(self, entry: PlanEntry, results: int) -> dict[str, Any]:
        """Return a cell's prompts, status and computing time for `run.json`, given its number of `results`."""
        cell = entry.cell.id
        if all((cell, evaluation) in self._results for evaluation in entry.evaluations):
            status = "computed" if cell in self._seconds else "cached"
        elif cell in self.failures:
            status = "failed"
        else:
            status = "kept" if results == len(entry.evaluations) else "pending"
        prompts = entry.cell.prompts.definition() if entry.cell.prompts else None
        by_method = defaultdict[str, float](float)
        for each in entry.evaluations:  # its worlds share a fit, so each has the time of them all
            if each.method and (cell, each) in self._results:
                by_method[each.method] = max(by_method[each.method], self._results[cell, each].seconds)
        return {"prompts": prompts, "status": status, "seconds": self._seconds.get(cell), "method_seconds": by_method}

    def _record(self, status: RunStatus, cells: list[CellRecord]) -> RunRecord:
        written = self._sweep.written
        digests = {name: digest_bytes(content) for name, content in self._source_files.items()}
        return {
            "format_version": RUN_VERSION,
            "name": self._sweep.name,
            "status": status,
            "started": self._started.isoformat(timespec="seconds"),
            "sweep": self._sweep.model_dump(mode="json"),
            "source": {
                "file": file_name(written.name),
                "overrides": list(written.overrides),
                "folder": str(written.folder),
                "digests": digests,
            },
            "versions": self._versions,
            "weights": self._by_subject("weights", lambda source: source.describe()),
            "data": self._by_subject("data", lambda source: source.dataset.description),
            "inputs": self._by_subject("inputs", lambda source: {"items": [i._asdict() for i in source.account()]}),
            "code": {name: f"sha256:{code.digest}" for s in self._sources.values() for name, code in s.code.items()},
            "hardware": self.hardware,
            "timings": {"seconds": time.monotonic() - self._clock, "embedding": self.embedding},
            "warnings": self.warnings,
            "skipped": [
                {"model": model, "dataset": dataset, "images": source.dataset.skipped}
                for (model, dataset), source in self._sources.items()
                if source.dataset.skipped
            ],
            "left_out": [omission.describe() for omission in self._plan.omissions],
            "cells": cells,
            "failures": [
                {"cell": cell, "label": self._cells[cell].label, "error": failure.error, "traceback": failure.traceback}
                for cell, failure in self.failures.items()
            ],
        }


def _outcomes_file(result: Result) -> str:
    return f"{OUTCOMES_FOLDER}/{result.tables['outcomes']['file'][0]}"


def _source_files(sweep: Sweep, sources: Iterable[Source]) -> dict[str, bytes]:
    """Return the sweep file and the source of its plug-ins, by their paths in the run's folder `source`."""
    files: dict[str, bytes] = {}
    for source in sources:
        for code in source.code.values():
            files |= code.files
        if isinstance(source, EncodedSource) and source.spec.runs_own_code:
            own = {name: path for name, path in source.weights.files.items() if name.startswith("code/")}
            files |= {name.removeprefix("code/"): path.read_bytes() for name, path in own.items()}
    return files | {file_name(sweep.written.name): sweep.written.text.encode(errors="backslashreplace")}
