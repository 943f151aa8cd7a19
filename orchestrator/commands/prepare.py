"""What `orch sweep` and `orch embed` do before any work: plan, look at the files, and refuse bad input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.atomic import require_writable
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Plan
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from orchestrator.terminal.plan import omission_lines
from orchestrator.terminal.reporter import Reporter
from tasks.errors import InputError, first_few


@dataclass(frozen=True)
class Prepared:
    """A sweep's whole `plan`, the `selected` part of it, and what was found of its files."""

    cache: Cache
    preflight: Preflight
    plan: Plan
    selected: Plan


def prepare(sweep: Sweep, cache_folder: Path, reporter: Reporter, *, only: Sequence[str], force: bool) -> Prepared:
    """Get ready. Missing weights cost only their model's cells; any other problem stops the sweep.

    Raises:
        InputError: With every problem that was found.
    """
    selection = Selection.parse(only, sweep)
    require_writable(cache_folder, "--cache")
    cache = Cache(cache_folder)
    preflight = Preflight(sweep, cache, reporter, thorough=selection.subjects(sweep))
    plan = make_plan(sweep, preflight.traits)
    selected = selection.narrow(plan)
    preflight.settle(plan.jobs())
    if not (jobs := selected.jobs()):
        why = first_few(omission_lines(selected.omissions)) or " Check --only against `orch sweep --dry-run`."
        raise InputError(f"the sweep has no cell to run.{why}")
    preflight.check_precomputed(jobs, force=force)
    preflight.check_tuning(jobs)
    problems = preflight.problems_of(jobs)
    if any(isinstance(problem, InputError) for problem in problems) or not preflight.sources.keys() & jobs.keys():
        raise InputError("\n".join(map(str, problems)))
    return Prepared(cache, preflight, plan, selected)
