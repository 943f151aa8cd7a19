"""`orch doctor`: finds what would stop a sweep or slow it down, before any long work starts."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.commands.session import Session
from orchestrator.doctor import Finding, SweepCheck, examine_cluster, examine_machine, is_writable
from orchestrator.ray_options import RayOptions
from orchestrator.request import Request
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import FAILED
from tasks.errors import counted


def doctor(
    file: Annotated[
        str | None, typer.Argument(metavar="[SWEEP]", help="A sweep file, whose needs are checked too.")
    ] = None,
    results: options.Results = Path("results"),
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
    cpu: options.Cpu = False,
) -> int:
    if not file and (only or overrides):
        raise typer.BadParameter("--only and --set go with a sweep file")
    request = Request("doctor", file or "", str(results), cache, only or (), overrides or (), ray=RayOptions(cpu=cpu))
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Print a section for each machine and for each part of the sweep, and return the exit status."""
    levels: Counter[str] = Counter()

    def show(title: str, findings: Iterable[Finding]) -> None:
        lines = [title]
        for level, text in findings:
            levels[level] += 1
            lines.append(f"  {level:<9}{textwrap.indent(text, ' ' * 11).lstrip()}")
        events.note("\n".join([*lines, ""]))

    folder, results = cache_folder(request.cache), Path(request.folder or "results").expanduser().absolute()
    files, cache_bytes, result_bytes, use_gpus = {}, 0, 0, not request.ray.cpu
    with Session(request.ray) as session:
        if request.has_sweep:
            cache = Cache(folder, read_only=not is_writable(folder))
            check = SweepCheck(load(), request.only, cache, on_gpu=session.options.expects_gpus())
            show("Models and data", check.check_inputs())
            show("Work", check.count_work())
            files, result_bytes = check.hub_files, check.result_bytes
            cache_bytes = check.embedding_bytes + result_bytes
        writes = {"--cache": (folder.absolute(), cache_bytes), "--results": (results, result_bytes)}
        if session.options.address is None:
            machines = [examine_machine(files, writes, use_gpus=use_gpus, ray_gpus=None)]
        else:
            session.start()
            machines, findings = examine_cluster(files, writes, use_gpus=use_gpus)
            show("Cluster", findings)
    for machine in machines:
        show(f"Machine {machine.name}", machine.findings)
    events.note(f"{counted(levels['PROBLEM'], 'problem')}, {counted(levels['warning'], 'warning')}")
    return FAILED if levels["PROBLEM"] else 0
