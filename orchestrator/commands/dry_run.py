"""`orch sweep --dry-run`: works out the plan and how much of it is cached. It writes nothing and reads no image."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.cluster.bundle import preview
from orchestrator.cluster.target import Target
from orchestrator.escaping import inert, inert_lines, plain_console
from orchestrator.planning.plan import PlanEntry, omission_lines
from orchestrator.planning.wording import aligned_settings, shown_settings
from orchestrator.request import Request
from orchestrator.sources.preflight import Preflight
from tasks.errors import InputError, MissingInputError, WeightsError, counted
from tasks.study.axes import AXES
from tasks.study.methods import options_of

_STATES = {True: "cached", False: "to compute", None: "unknown"}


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
    for cell, settings in zip(cells, aligned_settings(map(shown_settings, cells), names), strict=True):
        console.print(f"    {_STATES[cell['cached']]:<12}{settings}", soft_wrap=True)
