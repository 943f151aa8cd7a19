"""`orch sweep`: from a sweep file to a run's folder."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.atomic import require_writable
from orchestrator.cache.store import Cache
from orchestrator.execution.embedded import embedded_ray
from orchestrator.planning.plan import Plan
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.runs.folder import file_name
from orchestrator.runs.ledger import Ledger
from orchestrator.runs.recorder import Recorder
from orchestrator.sources.survey import Survey
from orchestrator.sweepfile.schema import Sweep
from orchestrator.terminal.plan import omission_lines
from orchestrator.terminal.reporter import Reporter
from tasks.errors import InputError, counted, first_few


@dataclass(frozen=True)
class Finished:
    """A run's folder, and how many of the selected cells were computed, cached and failed."""

    folder: Path
    computed: int
    cached: int
    failed: int


def run_sweep(
    sweep: Sweep,
    results: Path,
    cache_folder: Path,
    reporter: Reporter,
    *,
    only: Sequence[str] = (),
    force: bool = False,
) -> Finished:
    """Compute what is selected and not cached, and write the run's folder.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    folder, selection = results / file_name(sweep.name), Selection.parse(only, sweep)
    require_writable(folder, "--results")
    require_writable(cache_folder, "--cache")
    cache, subjects = Cache(cache_folder), selection.subjects(sweep)
    survey = Survey(sweep, cache, reporter, thorough=subjects)
    plan = make_plan(sweep, survey.traits)
    selected = selection.narrow(plan)
    jobs = selected.jobs()
    survey.settle(plan.jobs())
    _refuse_problems(survey, selected, force=force)

    with _locked(folder, reporter):
        recorder = Recorder(folder, sweep, plan, survey.sources, reporter)
        ledger = Ledger(jobs, survey.sources, cache, recorder, force=force)
        total = sum(map(len, jobs.values()))
        for name, dataset in survey.datasets.items():
            recorder.warnings += (warnings := dataset.warnings())
            for warning in warnings if name in {name for _, name in jobs} else ():
                reporter.warn(warning)
        for line in omission_lines(selected.omissions):
            reporter.note(f"Left out of {line}")
        for subject in jobs:
            if subject not in survey.sources:
                recorder.fail([job.cell for job in jobs[subject]], survey.problems[subject][0])
        reporter.note(f"{sweep.name}: {counted(total, 'cell')}, {ledger.count():,} to compute")
        _compute(ledger, reporter)
    failed = len(recorder.failures)
    return Finished(folder, recorder.computed, total - recorder.computed - failed, failed)


def _refuse_problems(survey: Survey, selected: Plan, *, force: bool) -> None:
    """Missing weights cost only their model's cells. Any other problem stops the sweep."""
    jobs = selected.jobs()
    if not jobs:
        why = first_few(omission_lines(selected.omissions)) or " Check --only against `orch sweep --dry-run`."
        raise InputError(f"the sweep has no cell to run.{why}")
    survey.check_stored(jobs, force=force)
    problems = survey.problems_of(jobs)
    if any(isinstance(problem, InputError) for problem in problems) or not survey.sources.keys() & jobs.keys():
        raise InputError("\n".join(map(str, problems)))


def _compute(ledger: Ledger, reporter: Reporter) -> None:
    status = "interrupted"
    try:
        if ledger.count():
            ledger.recorder.save("running")
            with embedded_ray() as dashboard:
                from orchestrator.execution.scheduler import execute

                if dashboard:
                    reporter.note(f"Dashboard: {dashboard}  (for its token: {_ray_command()} get-auth-token)")
                execute(ledger, reporter)
        status = "failed" if ledger.recorder.failures else "finished"
    finally:
        ledger.recorder.save(status)


def _ray_command() -> str:
    """How to call the `ray` of this installation from the user's shell."""
    beside = Path(sys.executable).with_name("ray")
    return shlex.quote(str(beside)) if beside.exists() and shutil.which("ray") != str(beside) else "ray"


@contextmanager
def _locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Keep two sweeps from writing one folder at once."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        reporter.note(f"Waiting for another sweep that is writing {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
