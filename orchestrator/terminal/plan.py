"""Prints the plan that `orch sweep --dry-run` works out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from orchestrator.commands.dry_run import DryRun
from orchestrator.escaping import inert, inert_lines, plain_console
from orchestrator.planning.plan import omission_lines
from orchestrator.planning.wording import aligned_settings, shown_settings
from tasks.errors import counted

_STATES = {True: "cached", False: "to compute", None: "unknown"}


def print_plan(plan: DryRun) -> None:
    """Print the cells by experiment, model and dataset; then prompts, omissions and absent files; then the totals."""
    cells = plan.cells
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
    lists = {f"Prompts for {dataset}": lines for dataset, lines in plan.prompts.items()}
    for heading, lines in (lists | {"Left out": omission_lines(plan.omissions), "Not here yet": plan.absent}).items():
        if lines:
            console.print(inert(heading), style="bold")
            console.print("\n".join(f"  {inert_lines(line)}" for line in lines) + "\n", soft_wrap=True)
    # A cell that experiments share runs once, and has work to do if any of them lacks a result.
    states = {cell["cell"]: cell["cached"] for cell in sorted(cells, key=lambda cell: not cell["cached"])}
    counts = Counter(states.values())
    totals = ", ".join(f"{counts[state]:,} {word}" for state, word in _STATES.items() if counts[state])
    console.print(f"{inert(plan.name)}: {counted(len(states), 'cell')}{': ' if totals else ''}{totals}", soft_wrap=True)


def _print_subject(console: Console, subject: str, cells: Sequence[Mapping[str, Any]]) -> None:
    methods = ", ".join(dict.fromkeys(method for cell in cells for method in cell["methods"]))
    console.print(f"  {inert(subject)}{': ' if methods else ''}{methods}", soft_wrap=True)
    for cell, settings in zip(cells, aligned_settings(map(shown_settings, cells)), strict=True):
        console.print(f"    {_STATES[cell['cached']]:<12}{settings}", soft_wrap=True)
