"""`orch sweep --dry-run`: the plan, and how much of it is cached. It writes nothing, and reads no image."""

import json
from pathlib import Path

from orchestrator.cache.store import Cache, cache_folder
from orchestrator.cluster.bundle import preview
from orchestrator.cluster.target import Target
from orchestrator.planning.plan import Entry
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.request import Request
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.load import load_sweep
from orchestrator.terminal.plan import print_plan
from orchestrator.terminal.reporter import Reporter
from tasks.errors import InputError, MissingInputError, WeightsError


def dry_run(request: Request, target: Target, *, as_json: bool) -> None:
    """Print the plan. Files that are absent are noted; files that are malformed are refused.

    For a sweep that would run on a cluster's head, this machine's files and cache say nothing.
    """
    remote, force = target.takes_jobs, request.force
    sweep = preview(request) if remote else load_sweep(Path(request.subject).expanduser(), request.overrides)
    selection, cache = Selection.parse(request.only, sweep), Cache(cache_folder(request.cache), read_only=True)
    reporter = Reporter(quiet=True)
    preflight = Preflight(sweep, cache, reporter)
    whole = make_plan(sweep, preflight.traits)
    plan = selection.narrow(whole)
    preflight.settle(whole.jobs())
    problems = [] if remote else preflight.problems_of(selection.subjects(sweep))
    if malformed := [problem for problem in problems if not isinstance(problem, MissingInputError | WeightsError)]:
        raise InputError("\n".join(map(str, malformed)))

    def is_cached(entry: Entry) -> bool | None:
        if force or remote:
            return False if force else None
        if source := preflight.sources.get(entry.cell.subject):
            return all(cache.has_result(source.result_key(entry.cell, evaluation)) for evaluation in entry.evaluations)
        absent = any(isinstance(problem, InputError) for problem in preflight.problems[entry.cell.subject])
        return None if absent or cache.has_any_result() else False

    cells = [entry.describe() | {"cached": is_cached(entry)} for entry in plan.entries]
    if as_json:
        print(json.dumps({"cells": cells}, indent=1))
    else:
        print_plan(sweep.name, cells, plan.omissions, [str(problem) for problem in problems])
        if remote:
            Reporter().note(f"It runs on {target.file or target.address}. For this machine's cache, add --local")
