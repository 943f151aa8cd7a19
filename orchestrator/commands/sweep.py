"""`orch sweep`: computes a sweep's cells and writes the run's folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator import events
from orchestrator.commands.prepare import prepare
from orchestrator.commands.session import Session
from orchestrator.execution.reading import VectorReader
from orchestrator.planning.plan import omission_lines
from orchestrator.ray_options import RayFailedError
from orchestrator.runs.files import RECORD_FILE, require_room
from orchestrator.runs.folder import read_run
from orchestrator.runs.groups import discard_groups, save_groups
from orchestrator.runs.pictures import save_pictures
from orchestrator.runs.record import RunStatus
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.status_guard import status_corrected
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable
from tasks.errors import counted
from tasks.filenames import file_name

_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Finished:
    """A run's folder, and how many of the selected cells were computed, cached and failed."""

    folder: Path
    computed: int
    cached: int
    failed: int


def compute_sweep(
    sweep: Sweep,
    results: Path,
    cache_folder: Path,
    session: Session,
    *,
    only: Sequence[str] = (),
    force: bool = False,
) -> Finished:
    """Compute what is selected and not cached, and write the run's folder.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    require_writable(folder := results / file_name(sweep.name), "--results")
    require_room(folder)
    prepared = prepare(sweep, cache_folder, only=only, force=force)
    preflight, selected, units = prepared.preflight, prepared.selected, prepared.selected.units()

    with _locked(folder):
        recorder = Recorder(folder, sweep, prepared.plan, preflight.sources)
        tracker = WorkTracker(units, preflight.sources, prepared.cache, recorder, force=force)
        total = sum(map(len, units.values()))
        recorder.warnings = preflight.warnings_of(preflight.sources)
        for warning in preflight.warnings_of(units):
            events.warn(warning)
        for line in omission_lines(selected.omissions):
            events.note(f"Left out of {line}")
        for subject in units:
            if subject not in preflight.sources:
                recorder.fail([unit.cell for unit in units[subject]], preflight.problems[subject][0])
        events.note(f"{sweep.name}: {counted(total, 'cell')}, {tracker.count():,} to compute")
        _compute(tracker, session)
        save_pictures(run := read_run(folder), preflight.sources, prepared.cache)
        save_groups(run)
        run.prune()
    failed = len(recorder.failures)
    return Finished(folder, recorder.computed, total - recorder.computed - failed, failed)


def _compute(tracker: WorkTracker, session: Session) -> None:
    """Compute the pending work units, and save the run with its final status however the work ends."""
    recorder, has_work = tracker.recorder, bool(tracker.count())
    status: RunStatus = "interrupted"
    with status_corrected(recorder.folder / RECORD_FILE, recorder.folder / _LOCK_FILE) if has_work else nullcontext():
        try:
            if has_work:
                discard_groups(recorder.folder)
                recorder.save("running")
                _execute(tracker, session)
            for warning in tracker.diagnose():
                recorder.warnings.append(warning)
                events.warn(warning)
            status = "failed" if recorder.failures else "finished"
        except RayFailedError:
            status = "failed"
            raise
        finally:
            tracker.close(status)


def _execute(tracker: WorkTracker, session: Session) -> None:
    from orchestrator.execution.scheduler import execute

    (reader := VectorReader(tracker)).read_ahead()
    work = {tracker.sources[subject]: units for subject, units in tracker.pending.items() if units}
    needs_encoders = tracker.force and any(isinstance(source, EncodedSource) for source in work)
    with session.workplace(work, tracker.recorder.warnings, needs_encoders=needs_encoders) as workplace:
        execute(reader, workplace)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep two sweeps from writing one folder at once."""
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        events.note(f"Waiting for another sweep that is writing {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
