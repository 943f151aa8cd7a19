"""`orch doctor`: finds what would stop a sweep or slow it down, before any long work starts."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.commands.session import Session
from orchestrator.doctor.disks import check_disks, disk_of
from orchestrator.doctor.estimate import Estimate
from orchestrator.doctor.findings import Finding, Level
from orchestrator.doctor.hosts import check_absent_hosts
from orchestrator.doctor.machines import Machine, check_agreement, check_machine, examine_machine
from orchestrator.doctor.sweep_needs import SweepNeeds
from orchestrator.exit_status import FAILED
from orchestrator.ray_options import RayOptions
from orchestrator.request import Request
from orchestrator.sweepfile.schema import Sweep
from tasks.checkpoints.hub import HubFile
from tasks.errors import counted, first_line

_NODE_SECONDS = 240.0  # within which every node must have answered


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
    sweep, results = load() if request.has_sweep else None, Path(request.folder or "results").expanduser()
    with Session(request.ray) as session:
        return FAILED if _finds_problems(sweep, results, cache_folder(request.cache), session, request.only) else 0


def _finds_problems(sweep: Sweep | None, results: Path, folder: Path, session: Session, only: Sequence[str]) -> bool:
    counts: Counter[Level] = Counter()

    def show(title: str, findings: Iterable[Finding]) -> None:
        lines = [title]
        for finding in findings:
            counts[finding.level] += 1
            lines.append(f"  {finding.level:<9}{textwrap.indent(finding.text, ' ' * 11).lstrip()}")
        events.note("\n".join([*lines, ""]))

    cache_disk = disk_of(folder)
    cache = Cache(folder, read_only=not cache_disk.is_writable)
    inputs = SweepNeeds(sweep, only, cache, on_gpu=session.options.expects_gpus()) if sweep else None
    outlooks = list(inputs.outlooks.values()) if inputs else []
    head_files = [file for outlook in outlooks for file in outlook.hub_files]
    worker_files = [file for outlook in outlooks for file in outlook.worker_files]
    if session.options.address is None:
        machines, of_cluster = [examine_machine([*head_files, *worker_files])], list[Finding]()
    else:
        machines, of_cluster = _examine_cluster(session, head_files, worker_files)
    for machine in machines:
        show(f"Machine {machine.name}", check_machine(machine, use_gpus=not session.options.cpu))
    if of_cluster:
        show("Cluster", of_cluster)

    cache_bytes = result_bytes = 0
    if inputs and machines:
        show("Models", inputs.check_models(machines))
        show("Data", inputs.check_data())
        show("Time", (estimate := Estimate(inputs, machines, use_gpus=not session.options.cpu)).findings())
        cache_bytes, result_bytes = estimate.embedding_bytes + estimate.result_bytes, estimate.result_bytes
    for machine in machines:
        downloads = sum(size for size in machine.downloads.values() if isinstance(size, int))
        needs = [(machine.hub_disk, downloads, "HF_HOME")]
        if machine is machines[0]:
            needs += [(cache_disk, cache_bytes, "--cache"), (disk_of(results), result_bytes, "--results")]
        show(f"Disks of {machine.name}", check_disks(needs))
    events.note(f"{counted(counts[Level.PROBLEM], 'problem')}, {counted(counts[Level.WARNING], 'warning')}")
    return bool(counts[Level.PROBLEM])


def _examine_cluster(
    session: Session, head_files: Sequence[HubFile], worker_files: Sequence[HubFile]
) -> tuple[list[Machine], list[Finding]]:
    """Return the nodes that answer, with the driver's node first, and the findings about the cluster as a whole."""
    session.start()
    from orchestrator.execution.resources import Node, on_every_node

    on_cpus = session.options.cpu

    def examine(node: Node, is_driver: bool) -> Machine:
        files = [*head_files] if is_driver else []
        if is_driver or node.gpus or on_cpus:
            files += worker_files
        found = examine_machine(files)
        return replace(
            found, name=f"{found.name} ({node.address})", cores=min(found.cores, node.cpus), ray_gpus=node.gpus
        )

    answers = on_every_node(examine, _NODE_SECONDS)
    machines = [answer for answer in answers.values() if isinstance(answer, Machine)]
    findings = [
        Finding(Level.PROBLEM, f"{node.address} cannot run orch ({first_line(answer)}). Run `ray down`, then `ray up`.")
        for node, answer in answers.items()
        if isinstance(answer, Exception)
    ]
    if machines:
        findings += check_agreement(machines, use_gpus=not on_cpus)
        findings += check_absent_hosts(machines[0], [node.address for node in answers])
    return machines, findings
