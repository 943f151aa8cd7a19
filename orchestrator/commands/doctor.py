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
from orchestrator.doctor import Finding
from orchestrator.doctor.cluster import examine_cluster
from orchestrator.doctor.machines import check_disks, check_machine, disk_of, examine_machine
from orchestrator.doctor.sweep import SweepCheck
from orchestrator.exit_status import FAILED
from orchestrator.ray_options import RayOptions
from orchestrator.request import Request
from orchestrator.sweepfile.schema import Sweep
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

    sweep, results = load() if request.has_sweep else None, Path(request.folder or "results").expanduser()
    cache_disk, use_gpus = disk_of(cache_folder(request.cache)), not request.ray.cpu
    cache = Cache(cache_folder(request.cache), read_only=not cache_disk.is_writable)
    with Session(request.ray) as session:
        check = SweepCheck(sweep, request.only, cache, on_gpu=session.options.expects_gpus()) if sweep else None
        files = [file for of_model in check.hub_files.values() for file in of_model] if check else []
        if session.options.address is None:
            machines, of_cluster = [examine_machine(files)], list[Finding]()
        else:
            session.start()
            machines, of_cluster = examine_cluster(files, use_gpus=use_gpus)
    for machine in machines:
        show(f"Machine {machine.name}", check_machine(machine, use_gpus=use_gpus))
    if of_cluster:
        show("Cluster", of_cluster)
    cache_bytes = result_bytes = 0
    if check:
        show("Models", check.check_models(machines))
        show("Data", check.check_data())
        show("Work", check.count_work())
        cache_bytes, result_bytes = check.embedding_bytes + check.result_bytes, check.result_bytes
    for machine in machines:
        needs = [(machine.hub_disk, sum(n for n in machine.downloads.values() if isinstance(n, int)), "HF_HOME")]
        if machine is machines[0]:
            needs += [(cache_disk, cache_bytes, "--cache"), (disk_of(results), result_bytes, "--results")]
        show(f"Disks of {machine.name}", check_disks(needs))
    events.note(f"{counted(levels['PROBLEM'], 'problem')}, {counted(levels['warning'], 'warning')}")
    return FAILED if levels["PROBLEM"] else 0
