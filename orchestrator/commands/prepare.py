"""The first steps of `orch sweep`, `orch embed` and `orch fit`: plan, inspect the files, and refuse bad input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator import events
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Plan, omission_lines
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable
from tasks.errors import InputError, first_few


@dataclass(frozen=True)
class Prepared:
    """A sweep's whole `plan`, the `selected` part of it, the cache, and the `preflight` checks of its files."""

    cache: Cache
    preflight: Preflight
    plan: Plan
    selected: Plan


def prepare(sweep: Sweep, cache_folder: Path, *, only: Sequence[str], force: bool) -> Prepared:
    """Plan a sweep and check its inputs. Missing weights fail only that model's cells; other problems stop the sweep.

    Raises:
        InputError: With every problem that was found.
    """
    selection = Selection.parse(only, sweep)
    require_writable(cache_folder, "--cache")
    cache = Cache(cache_folder)
    preflight = Preflight(sweep, cache, thorough=selection.subjects(sweep))
    plan = make_plan(sweep, preflight.traits)
    selected = selection.narrow(plan)
    preflight.choose_modes(plan.units())
    if not (units := selected.units()):
        why = first_few(omission_lines(selected.omissions)) or " Check --only against `orch sweep --dry-run`."
        raise InputError(f"the sweep has no cell to run.{why}")
    preflight.check_precomputed(units, force=force)
    preflight.check_leaks(units)
    preflight.check_tuning(units)
    preflight.check_prompts(units)
    problems = preflight.problems_of(units)
    if any(isinstance(problem, InputError) for problem in problems) or not preflight.sources.keys() & units.keys():
        raise InputError("\n".join(map(str, problems)))
    for line in dict.fromkeys(line for s in units if s in preflight.sources for line in preflight.sources[s].unused()):
        events.note(line)
    for line in dict.fromkeys(preflight.idle_validation(units)):
        events.note(line)
    return Prepared(cache, preflight, plan, selected)
