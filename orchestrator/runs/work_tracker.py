"""Tracks which work units of a sweep still lack results. A new result goes to the cache, then to the run's folder."""

import json
import platform
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, cast

from orchestrator import events
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.planning.plan import Cell, PlanEntry, Subject, WorkUnit
from orchestrator.runs import files
from orchestrator.runs.frames import ORIGINS_MARK, PreviousRun, labels_file, result_frames, split_files
from orchestrator.runs.record import CellRecord, FailureRecord, RunRecord, RunStatus, group_labels, versions
from orchestrator.sources.base import Source, diagnose
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import file_name, write_file
from tasks.errors import describe_error
from tasks.hardware.cards import usable_cores
from tasks.metrics import Result
from tasks.migration import is_earlier_origin_current
from tasks.study.methods import options_of
from tasks.study.settings import SHARED_FORMULA_VERSION, Evaluation

_SAVE_SECONDS = 3.0


class WorkTracker:
    """Holds the state of every cell in the plan, whether or not this run computes it, and writes the run's folder.

    A cell that this run leaves without a result keeps its earlier rows, unless they are known to be out of date. With
    `force`, cached results are ignored.

    Attributes:
        pending: The work units that still lack results, for each subject that has a source.
        ended: How many work units have finished or failed in this run.
        trials_run: How many trials of tuned work units this run has computed.
        seconds: The time that each cell took, by cell id, if this run has computed it.
        failures: The failure of each failed cell, by cell id.
        warnings: The warnings about the data that the user was shown.
        hardware: A description of the driver's machine, and of Ray's resources if Ray was started.
        embedding: The images and prompts that this run embedded, by model and dataset.
    """

    def __init__(self, folder: Path, sweep: Sweep, preflight: Preflight, *, force: bool) -> None:
        self.folder, self.sources, self.force = folder, preflight.sources, force
        self._sweep, self._plan, self._units, self._cache = sweep, preflight.plan, preflight.units, preflight.cache
        self.ended = self.trials_run = 0
        self.seconds: dict[str, float] = {}
        self.failures: dict[str, FailureRecord] = {}
        self.warnings: list[str] = []
        self.hardware: dict[str, Any] = {"driver": {"platform": platform.platform(), "cpus": usable_cores()}}
        self.embedding: list[dict[str, Any]] = []
        self._previous = PreviousRun(folder)
        self._cells = {entry.cell.id: entry.cell for entry in self._plan.entries}
        self._origin, self._source_files = cache(self._origin_of), _source_files(sweep, self.sources.values())
        self._results: dict[tuple[str, Evaluation], Result] = {}
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._due, self._versions = 0.0, versions()
        self._inputs = split_files(self.sources)  # the files that stay the same all through the run
        files.require_room(folder, self._inputs)
        self._inputs |= {f"{files.SOURCE_FOLDER}/{name}": content for name, content in self._source_files.items()}
        for each in {each for source in self.sources.values() for each in source.dataset.each_split.values()}:
            self._inputs[f"{files.LABELS_FOLDER}/{each.description['labels']}"] = labels_file(each.manifest)
        self.pending: dict[Subject, list[WorkUnit]] = {each: [] for each in preflight.units if each in self.sources}
        for unit in (unit for subject in self.pending for unit in preflight.units[subject]):
            if missing := tuple(each for each in unit.evaluations if force or not self._load(unit.cell, each)):
                self.pending[unit.cell.subject].append(WorkUnit(unit.cell, missing))

    def _cached(self, cell: Cell, evaluation: Evaluation) -> Result | None:
        return self._cache.read_result(self.sources[cell.subject].result_key(cell, evaluation))

    def headlines(self, units: Iterable[WorkUnit]) -> list[str]:
        """Return a line with the headline metric of each evaluation of the work units that has a cached result."""
        lines = []
        for cell, evaluation in ((unit.cell, each) for unit in units for each in unit.evaluations):
            metrics = result.metrics if (result := self._cached(cell, evaluation)) else {}
            if defined := [name for name in evaluation.task_entry.headlines if metrics.get(name) is not None]:
                world = f" in the {evaluation.world} world" if evaluation.world else ""
                lines.append(f"{cell.label}: {evaluation.method} has {defined[0]} {metrics[defined[0]]:.2f}{world}")
        return lines

    def diagnose(self) -> None:
        """Give and record the warnings about the embeddings of the selected subjects."""
        for subject in self.pending:
            for warning in diagnose(self.sources[subject], self._units[subject]):
                self.warnings.append(warning)
                events.warn(warning)

    def count(self) -> int:
        """Return how many work units are pending."""
        return sum(map(len, self.pending.values()))

    def finish(self, unit: WorkUnit, results: Sequence[Result], seconds: float) -> None:
        """Cache and record a work unit's results, and take it off the pending list."""
        for evaluation, result in zip(unit.evaluations, results, strict=True):
            self._cache.write_result(self.sources[unit.cell.subject].result_key(unit.cell, evaluation), result)
        for evaluation, result in zip(unit.evaluations, results, strict=True):
            self._add(unit.cell, evaluation, result)
        self.seconds[unit.cell.id] = seconds
        self._end([unit])

    def fail(self, units: Iterable[WorkUnit], error: BaseException) -> None:
        """Record that those of the work units that are still pending failed, and take them off that list."""
        if failed := [unit for unit in units if unit in self.pending[unit.cell.subject]]:
            self.record_failure([unit.cell for unit in failed], error)
            self._end(failed)

    def _end(self, units: Sequence[WorkUnit]) -> None:
        """Take work units off the pending list, and save if that is due. Saves take at most about 5% of the time."""
        for unit in units:
            self.pending[unit.cell.subject].remove(unit)
        self.ended += len(units)
        if time.monotonic() >= self._due:
            self.save("running")

    def _load(self, cell: Cell, evaluation: Evaluation) -> bool:
        """Record an evaluation's cached result, and return whether there is one."""
        if result := self._cached(cell, evaluation):
            self._add(cell, evaluation, result)
        return result is not None

    def _add(self, cell: Cell, evaluation: Evaluation, result: Result) -> None:
        if result.outcomes:
            _write_if_changed(self._outcomes_file(result), result.outcomes)
        self._results[cell.id, evaluation] = replace(result, outcomes=b"")

    def _outcomes_file(self, result: Result) -> Path:
        return self.folder / files.OUTCOMES_FOLDER / str(result.tables["outcomes"]["file"][0])

    def log(self, label: str, printed: str) -> None:
        """Add what a cell's plug-ins printed to the run's log."""
        if printed:
            with (self.folder / files.LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"== {label}, in the run of {self._started:%Y-%m-%d %H:%M:%S} UTC\n{printed.rstrip()}\n")

    def record_failure(self, cells: Sequence[Cell], error: BaseException) -> None:
        """Record that these cells failed with one error, and warn unless that error has already been reported."""
        message = describe_error(error)
        if all(message != known["error"] for known in self.failures.values()):
            more = f" and {len(cells) - 1:,} more" if len(cells) > 1 else ""
            events.warn(f"{cells[0].label}{more}: {message}", kind="failed")
        self.log(cells[0].label, "".join(getattr(getattr(error, "cause", error), "__notes__", ())))
        trace = getattr(error, "traceback_str", None) or "".join(traceback.format_exception(error))
        for cell in cells:
            self.failures[cell.id] = {"cell": cell.id, "label": cell.label, "error": message, "traceback": trace}

    def close(self, status: RunStatus) -> None:
        """Save the run for the last time, first restoring from the cache any outcomes files that were deleted."""
        for (cell, evaluation), result in self._results.items():
            if "outcomes" in result.tables and not self._outcomes_file(result).is_file():
                self._load(self._cells[cell], evaluation)
        self.save(status)

    def save(self, status: RunStatus) -> None:
        """Write the run's folder, with `status` as the run's status in `run.json`."""
        began, record = time.monotonic(), self._record(status)
        found, origins = [], {}
        options = dict.fromkeys(name for cell in self._cells.values() for name in options_of(cell.settings))
        for entry in self._plan.entries:
            results, described = self._gather(entry), options | entry.describe()
            for evaluation, (result, origin) in results.items():
                about = described | vars(evaluation)
                found.append((about | {"group_labels": group_labels(record, about)}, result))
                origins[json.dumps([about[name] for name in ("experiment", *files.KEY)])] = origin
            record["cells"].append(cast(CellRecord, described | self._status(entry, len(results))))
        frames = result_frames(found)
        self._previous.protect(frames["metrics"])
        for name, content in self._inputs.items():
            _write_if_changed(self.folder / name, content)
        for name, frame in frames.items():
            metadata = {ORIGINS_MARK: json.dumps(origins)} if name == "metrics" else {}
            write_file(self.folder / f"{name}.parquet", files.parquet(frame, metadata))
        write_file(self.folder / files.RECORD_FILE, json.dumps(record, indent=1).encode())
        self._due = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - began))

    def _by_subject(self, key: Literal["weights", "data", "inputs"], describe: Callable[[Source], Any]) -> list[Any]:
        """Return the record's list `key`, with an entry per subject. A subject with no source keeps its old entry."""
        earlier = self._previous.run.record[key] if self._previous.run else []
        entries: dict[Subject, Any] = {(entry["model"], entry["dataset"]): entry for entry in earlier}
        entries |= {s: {"model": s[0], "dataset": s[1], **describe(source)} for s, source in self.sources.items()}
        return [entries[s] for s in dict.fromkeys(cell.subject for cell in self._cells.values()) if s in entries]

    def _origin_of(self, cell_id: str, evaluation: Evaluation) -> list[str]:
        """Return two hashes: of what the sweep says of a result, and its cache key, which is empty without a source."""
        cell, evaluation = self._cells[cell_id], replace(evaluation, top_k=())  # further guesses only add metrics
        specs = [self._sweep.models[cell.model], *self._sweep.datasets_behind(cell.dataset).values()]
        said: list[Any] = [spec.definition() for spec in specs]
        for source in islice(self.sources.values(), 1):  # every source has the code of all plug-ins
            if codes := source.code_of(WorkUnit(cell, (evaluation,))):
                said += [evaluation.definition, *(code.digest for code in codes)]
        own = self.sources.get(cell.subject)
        return [digest_of(said), own.result_key(cell, evaluation)[:32] if own else ""]

    def _gather(self, entry: PlanEntry) -> dict[Evaluation, tuple[Result, list[str]]]:
        """Return a plan entry's results, each with its origin. Where this run has none, an earlier one may be kept."""
        results, cell = {}, entry.cell.id
        for each in entry.evaluations:
            origin = self._origin(cell, each)
            if (cell, each) in self._results:
                results[each] = self._results[cell, each], origin
                continue
            found = self._previous.results.get((cell, each.task, each.method, each.world), {})
            for result, earlier in [found[entry.experiment]] if entry.experiment in found else found.values():
                if self._is_current(earlier, entry.cell, each):
                    results[each] = result, origin if origin[1] else earlier
        return results

    def _is_current(self, earlier: list[str], cell: Cell, evaluation: Evaluation) -> bool:
        """Compare an earlier result's origin by its cache key where that is known, and otherwise by the sweep file."""
        said, key = self._origin(cell.id, evaluation)
        if not key or len(earlier[1]) == len(key):
            return earlier[1] == key if key else earlier[0] == said
        source = self.sources[cell.subject]
        vectors = digest_of([SHARED_FORMULA_VERSION, source.key])
        return is_earlier_origin_current(earlier[1], vectors, source.dependencies(WorkUnit(cell, (evaluation,))))

    def _status(self, entry: PlanEntry, results: int) -> dict[str, Any]:
        """Return a cell's prompts, status and computing time for `run.json`, given its number of `results`."""
        cell = entry.cell.id
        if all((cell, evaluation) in self._results for evaluation in entry.evaluations):
            status = "computed" if cell in self.seconds else "cached"
        elif cell in self.failures:
            status = "failed"
        else:
            status = "kept" if results == len(entry.evaluations) else "pending"
        prompts = entry.cell.prompts.definition() if entry.cell.prompts else None
        by_method = defaultdict[str, float](float)
        for each in entry.evaluations:  # its worlds share a fit, so each has the time of them all
            if each.method and (cell, each) in self._results:
                by_method[each.method] = max(by_method[each.method], self._results[cell, each].seconds)
        return {"prompts": prompts, "status": status, "seconds": self.seconds.get(cell), "method_seconds": by_method}

    def _record(self, status: RunStatus) -> RunRecord:
        """Return the content of `run.json`, as yet without its `cells`."""
        written = self._sweep.written
        file, overrides = file_name(written.name), list(written.overrides)
        skipped = {subject: source.dataset.skipped for subject, source in self.sources.items()}
        digests = {name: digest_bytes(content) for name, content in self._source_files.items()}
        return {
            "format_version": files.RUN_VERSION,
            "name": self._sweep.name,
            "status": status,
            "started": self._started.isoformat(timespec="seconds"),
            "sweep": self._sweep.model_dump(mode="json"),
            "source": {"file": file, "overrides": overrides, "folder": str(written.folder), "digests": digests},
            "versions": self._versions,
            "weights": self._by_subject("weights", lambda source: source.describe()),
            "data": self._by_subject("data", lambda source: source.dataset.description),
            "inputs": self._by_subject("inputs", lambda source: {"items": [i._asdict() for i in source.account()]}),
            "code": {name: f"sha256:{code.digest}" for s in self.sources.values() for name, code in s.code.items()},
            "hardware": self.hardware,
            "timings": {"seconds": time.monotonic() - self._clock, "embedding": self.embedding},
            "warnings": self.warnings,
            "skipped": [{"model": s[0], "dataset": s[1], "images": images} for s, images in skipped.items() if images],
            "left_out": [omission.describe() for omission in self._plan.omissions],
            "cells": [],
            "failures": list(self.failures.values()),
        }


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_file(path, content)


def _source_files(sweep: Sweep, sources: Iterable[Source]) -> dict[str, bytes]:
    """Return the sweep file and the source of its plug-ins, by their paths in the run's folder `source`."""
    found: dict[str, bytes] = {}
    for source in sources:
        for code in source.code.values():
            found |= code.files
        if isinstance(source, EncodedSource) and source.spec.runs_own_code:
            own = {name: path for name, path in source.weights.files.items() if name.startswith("code/")}
            found |= {name.removeprefix("code/"): path.read_bytes() for name, path in own.items()}
    return found | {file_name(sweep.written.name): sweep.written.text.encode(errors="backslashreplace")}
