"""`orch sweep --dry-run`: works out the plan and how much of it is cached. It writes nothing and reads no image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.cache.store import Cache, cache_folder
from orchestrator.cluster.bundle import preview
from orchestrator.cluster.target import Target
from orchestrator.planning.plan import Omission, PlanEntry
from orchestrator.request import Request
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.load import load_sweep
from tasks.errors import InputError, MissingInputError, WeightsError


@dataclass(frozen=True)
class DryRun:
    """What a sweep would do.

    Attributes:
        name: The sweep's name.
        cells: Each cell as JSON values. Its key `cached` is True, False, or None if that is not known.
        omissions: What the sweep asks for but the plan leaves out.
        absent: A message about each file that is not there yet.
        prompts: For each dataset whose cells read prompts, some of them as they are filled in.
    """

    name: str
    cells: list[dict[str, Any]]
    omissions: Sequence[Omission]
    absent: list[str]
    prompts: dict[str, list[str]]


def dry_run(request: Request, target: Target) -> DryRun:
    """Return the plan of a request. Missing files are listed in the result, and malformed files raise `InputError`.

    If the sweep would run on a cluster's head, this machine's files and cache are irrelevant and are not reported.
    """
    remote, force = target.takes_jobs, request.force
    sweep = preview(request) if remote else load_sweep(Path(request.subject).expanduser(), request.overrides)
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
    prompts = {} if remote else _example_prompts(plan.entries, preflight)
    return DryRun(sweep.name, cells, plan.omissions, [str(problem) for problem in problems], prompts)


def _example_prompts(entries: Sequence[PlanEntry], preflight: Preflight) -> dict[str, list[str]]:
    """Return examples of the cells' prompts, for each dataset whose labels are at hand."""
    distinct = {(e.cell.dataset, repr(e.cell.prompts)): e.cell.prompts for e in entries if e.cell.prompts}
    examples: dict[str, list[str]] = {}
    for (name, _), prompts in distinct.items():
        if dataset := preflight.labels_of(name)[0]:
            examples[name] = list(dict.fromkeys([*examples.get(name, ()), *prompts.examples(dataset.labels)]))
    return examples
