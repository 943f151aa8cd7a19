"""`orch sweep`: computes a sweep's cells and writes the run's folder, or with `--dry-run` only shows the plan."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from filelock import FileLock, Timeout
from rich.console import Console

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.cleanup import followed_by, mark_interrupted
from orchestrator.cluster.bundle import preview
from orchestrator.cluster.target import Target
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of, with_sweep_of_run
from orchestrator.commands.session import Session
from orchestrator.escaping import inert, inert_lines, plain_console
from orchestrator.execution.cells import execute
from orchestrator.planning.plan import PlanEntry, omission_lines
from orchestrator.planning.wording import aligned_settings
from orchestrator.ray_options import CELL_SECONDS, ENCODER_SECONDS, GPU_WAIT_SECONDS, RayFailedError, RayOptions
from orchestrator.report.mistakes import save_pictures
from orchestrator.request import Request
from orchestrator.runs.files import RECORD_FILE, discard_groups, read_run, require_room, save_groups
from orchestrator.runs.record import RunStatus
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import FAILED, point_to_run, run_cancellable
from tasks.atomic import file_name, require_writable
from tasks.errors import InputError, MissingInputError, WeightsError, counted
from tasks.study.axes import AXES
from tasks.study.methods import options_of

_LOCK_FILE = ".lock"
_STATES = {True: "cached", False: "to compute", None: "unknown"}


def sweep(
    file: options.SweepOrRun,
    results: options.Results = Path("results"),
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
    plugins: options.Plugins = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the cells and what is cached; do nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run, print the cells as JSON.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings and cells that are cached.")] = False,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
    cpu: options.Cpu = False,
    gpu_wait: options.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: options.EncoderTimeout = ENCODER_SECONDS,
    cell_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.001, max=1e6, help="How long one cell may run.")
    ] = CELL_SECONDS,
    keep_alive: Annotated[
        bool, typer.Option("--keep-alive", help="Keep an embedded dashboard open afterwards.")
    ] = False,
    ray: Annotated[bool, typer.Option("--ray", help="Start Ray even if the cells would be done sooner.")] = False,
) -> int:
    if as_json and not dry_run:
        raise typer.BadParameter("--json goes with --dry-run")
    on_ray = RayOptions(None, cpu, keep_alive, cell_timeout, gpu_wait, encoder_timeout, always=ray)
    request = Request("sweep", file, str(results), cache, only or (), overrides or (), force=force, ray=on_ray)
    request = with_sweep_of_run(request, plugins)
    target = target_of(request, local=local, address=address, cluster=cluster)
    return show_plan(request, target, as_json=as_json) if dry_run else dispatch(request, target)


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Compute what is selected and not cached, write the run's folder, and return the exit status.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    sweep = load()
    folder = Path(request.folder or "results").expanduser() / file_name(sweep.name)
    require_writable(folder, "--results")
    require_room(folder)
    with Session(request.ray) as session:
        has_failed = _write_run(sweep, session.prepare(sweep, request), folder, session, force=request.force)
        if not request.on_head:
            point_to_run(folder, has_failed)
    return FAILED if has_failed else 0


def _write_run(sweep: Sweep, preflight: Preflight, folder: Path, session: Session, *, force: bool) -> bool:
    """Compute the selected cells into the run's folder, and return whether any failed."""
    units = preflight.units

    with _locked(folder):
        tracker = WorkTracker(folder, sweep, preflight, force=force)
        total = sum(map(len, units.values()))
        tracker.warnings = session.notices.kept
        tracker.warnings[:0] = preflight.warnings_of(preflight.sources)
        for warning in preflight.warnings_of(units):
            events.warn(warning)
        for line in omission_lines(preflight.selected.omissions):
            events.note(f"Left out of {line}")
        for subject in units:
            if subject not in preflight.sources:
                tracker.record_failure([unit.cell for unit in units[subject]], preflight.problems[subject][0])
        events.note(f"{sweep.name}: {counted(total, 'cell')}, {tracker.count():,} to compute")
        _compute(tracker, session)
        save_pictures(written := read_run(folder), preflight.sources, preflight.cache)
        save_groups(written)
        written.prune()
    computed, failed = len(tracker.seconds), len(tracker.failures)
    summary = f"{computed:,} computed, {total - computed - failed:,} cached, {failed:,} failed"
    events.note(f"{summary}; tuning ran {counted(tracker.trials_run, 'trial')}" if tracker.trials_run else summary)
    return bool(failed)


def _compute(tracker: WorkTracker, session: Session) -> None:
    """Compute the pending work units, and save the run with its final status however the work ends."""
    has_work = bool(tracker.count())
    status: RunStatus = "interrupted"
    files = (tracker.folder.absolute() / name for name in (RECORD_FILE, _LOCK_FILE))
    with followed_by(mark_interrupted, *files, always=False) if has_work else nullcontext():
        try:
            if has_work:
                discard_groups(tracker.folder)
                tracker.save("running")
                _execute(tracker, session)
            tracker.diagnose()
            status = "failed" if tracker.failures else "finished"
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


def show_plan(request: Request, target: Target, *, as_json: bool) -> int:
    """Print the plan of a request. Missing files are listed, and malformed files raise an `InputError`.

    If the sweep would run on a cluster's head, this machine's files and cache are irrelevant and are not reported.
    """
    remote, force = target.takes_jobs, request.force
    sweep = preview(request) if remote else request.load_sweep()
    cache = Cache(cache_folder(request.cache), read_only=True)
    on_gpu = replace(request.ray, address=target.address).expects_gpus()
    preflight = Preflight(sweep, request.only, cache, on_gpu=on_gpu, quick=True)
    plan, problems = preflight.selected, [] if remote else preflight.problems_of(preflight.subjects)
    if malformed := [problem for problem in problems if not isinstance(problem, MissingInputError | WeightsError)]:
        raise InputError("\n".join(map(str, malformed)))

    def is_cached(entry: PlanEntry) -> bool | None:
        if force or remote:
            return False if force else None
        if entry.cell.subject in preflight.sources:
            return preflight.is_cached(entry)
        absent = any(isinstance(problem, InputError) for problem in preflight.problems[entry.cell.subject])
        return None if absent or preflight.cache.has_any_result() else False

    cells = [entry.describe() | {"cached": is_cached(entry)} for entry in plan.entries]
    if as_json:
        print(json.dumps({"cells": cells}, indent=1))
        return 0
    prompts = {} if remote else _example_prompts(plan.entries, preflight)
    lists = {f"Prompts for {dataset}": lines for dataset, lines in prompts.items()}
    lists |= {"Left out": omission_lines(plan.omissions), "Not here yet": list(map(str, problems))}
    _print_plan(sweep.name, cells, lists)
    if remote:
        events.note(f"It runs on {target.file or target.address}. For this machine's cache, add --local")
    return 0


def _example_prompts(entries: Sequence[PlanEntry], preflight: Preflight) -> dict[str, list[str]]:
    """Return examples of the cells' prompts, for each dataset whose labels are at hand."""
    distinct = {(e.cell.dataset, repr(e.cell.prompts)): e.cell.prompts for e in entries if e.cell.prompts}
    examples: dict[str, list[str]] = {}
    for (name, _), prompts in distinct.items():
        if dataset := preflight.labels_of(name)[0]:
            examples[name] = list(dict.fromkeys([*examples.get(name, ()), *prompts.examples(dataset.labels)]))
    return examples


def _print_plan(name: str, cells: Sequence[Mapping[str, Any]], lists: Mapping[str, Sequence[str]]) -> None:
    """Print the cells by experiment, model and dataset; then the `lists` under their headings; then the totals."""
    console = plain_console()
    groups: dict[str, dict[str, list[Mapping[str, Any]]]] = {}
    for cell in cells:
        worlds = f", {' and '.join(cell['worlds'])} world" if cell["worlds"] else ""
        subjects = groups.setdefault(f"{cell['experiment']} ({cell['task']}{worlds})", {})
        subjects.setdefault(f"{cell['model']} on {cell['dataset']}", []).append(cell)
    for heading, subjects in groups.items():
        console.print(inert(heading), style="bold", soft_wrap=True)
        for subject, members in subjects.items():
            _print_subject(console, subject, members)
        console.print()
    for heading, lines in lists.items():
        if lines:
            console.print(inert(heading), style="bold")
            console.print("\n".join(f"  {inert_lines(line)}" for line in lines) + "\n", soft_wrap=True)
    # A cell that experiments share runs once, and has work to do if any of them lacks a result.
    states = {cell["cell"]: cell["cached"] for cell in sorted(cells, key=lambda cell: not cell["cached"])}
    counts = Counter(states.values())
    totals = ", ".join(f"{counts[state]:,} {word}" for state, word in _STATES.items() if counts[state])
    console.print(f"{inert(name)}: {counted(len(states), 'cell')}{': ' if totals else ''}{totals}", soft_wrap=True)


def _print_subject(console: Console, subject: str, cells: Sequence[Mapping[str, Any]]) -> None:
    methods = ", ".join(dict.fromkeys(method for cell in cells for method in cell["methods"]))
    console.print(f"  {inert(subject)}{': ' if methods else ''}{methods}", soft_wrap=True)
    names = [*AXES, *dict.fromkeys(name for cell in cells for name in options_of(cell))]
    for cell, settings in zip(cells, aligned_settings(cells, names), strict=True):
        console.print(f"    {_STATES[cell['cached']]:<12}{settings}", soft_wrap=True)
