"""`orch sweep`: computes a sweep's cells and writes the run's folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator import events
from orchestrator.aftermath import followed_by, mark_interrupted
from orchestrator.commands.session import Session
from orchestrator.execution.scheduler import execute
from orchestrator.interrupts import run_cancellable
from orchestrator.planning.plan import omission_lines
from orchestrator.ray_options import RayFailedError
from orchestrator.runs.files import RECORD_FILE, require_room
from orchestrator.runs.folder import read_run
from orchestrator.runs.groups import discard_groups, save_groups
from orchestrator.runs.pictures import save_pictures
from orchestrator.runs.record import RunStatus
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable
from tasks.errors import counted
from tasks.filenames import file_name

_LOCK_FILE = ".lock"


def compute_sweep(
    sweep: Sweep, results: Path, cache_folder: Path, session: Session, *, only: Sequence[str], force: bool
) -> tuple[Path, bool]:
    """Compute what is selected and not cached, and write the run's folder. Return it, and whether a cell failed.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    require_writable(folder := results / file_name(sweep.name), "--results")
    require_room(folder)
    preflight = session.prepare(sweep, cache_folder, only=only, force=force)
    units = preflight.units

    with _locked(folder):
        recorder = Recorder(folder, sweep, preflight.plan, preflight.sources)
        tracker = WorkTracker(units, preflight.sources, preflight.cache, recorder, force=force)
        total = sum(map(len, units.values()))
        recorder.warnings = session.notices.kept
        recorder.warnings[:0] = preflight.warnings_of(preflight.sources)
        for warning in preflight.warnings_of(units):
            events.warn(warning)
        for line in omission_lines(preflight.selected.omissions):
            events.note(f"Left out of {line}")
        for subject in units:
            if subject not in preflight.sources:
                recorder.fail([unit.cell for unit in units[subject]], preflight.problems[subject][0])
        events.note(f"{sweep.name}: {counted(total, 'cell')}, {tracker.count():,} to compute")
        _compute(tracker, session)
        save_pictures(run := read_run(folder), preflight.sources, preflight.cache)
        save_groups(run)
        run.prune()
    failed = len(recorder.failures)
    summary = f"{recorder.computed:,} computed, {total - recorder.computed - failed:,} cached, {failed:,} failed"
    events.note(f"{summary}; tuning ran {counted(tracker.trials_run, 'trial')}" if tracker.trials_run else summary)
    return folder, bool(failed)


def _compute(tracker: WorkTracker, session: Session) -> None:
    """Compute the pending work units, and save the run with its final status however the work ends."""
    recorder, has_work = tracker.recorder, bool(tracker.count())
    status: RunStatus = "interrupted"
    files = (recorder.folder.absolute() / name for name in (RECORD_FILE, _LOCK_FILE))
    with followed_by(mark_interrupted, *files, always=False) if has_work else nullcontext():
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
    work = {tracker.sources[subject]: units for subject, units in tracker.pending.items() if units}
    passes = session.plan_passes(work, force=tracker.force)
    with session.backend(work, passes) as backend:
        run_cancellable(execute(tracker, passes, backend))
    session.notices.repeat()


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
