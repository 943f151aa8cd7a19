"""Checking a cluster from its head: whether its nodes agree, and why a host of the cluster file has not joined.

Ray rejects a node whose Python or Ray version differs from the head's, and says so only in a log.
"""

import socket
import subprocess
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from orchestrator.doctor import Finding
from orchestrator.doctor.machines import Machine, examine_machine
from tasks.checkpoints.hub import HubFile
from tasks.errors import first_line

_NODE_SECONDS = 240.0  # within which every node must have answered
_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves the cluster file on the head under this name
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "StrictHostKeyChecking=accept-new", "LogLevel=ERROR")
_SSH_FAILED = 255
_ANSWER_SECONDS = 30
_VERSIONS = "import importlib.metadata as m, platform; print(platform.python_version(), m.version('ray'))"
_LOG = "The launcher's log on the head says more: `ray monitor CLUSTER_FILE`."


def examine_cluster(files: Sequence[HubFile], *, use_gpus: bool) -> tuple[list[Machine], list[Finding]]:
    """Return the nodes that answer, with the driver's node first, and the findings about the cluster as a whole."""
    from orchestrator.execution.resources import Node, on_every_node

    def examine(node: Node, is_driver: bool) -> Machine:
        embeds = node.gpus or not use_gpus
        found = examine_machine([file for file in files if is_driver or (embeds and file.is_for_workers)])
        name = f"{found.name} ({node.address})"
        return found._replace(name=name, cores=min(found.cores, node.cpus), ray_gpus=node.gpus)

    answers = on_every_node(examine, _NODE_SECONDS)
    machines = [answer for answer in answers.values() if isinstance(answer, Machine)]
    findings: list[Finding] = [
        ("PROBLEM", f"{node.address} cannot run orch ({first_line(answer)}). Run `ray down`, then `ray up`.")
        for node, answer in answers.items()
        if isinstance(answer, Exception)
    ]
    if machines:
        findings += check_agreement(machines, use_gpus=use_gpus)
        findings += _check_absent_hosts(machines[0], [node.address for node in answers])
    return machines, findings


def check_agreement(machines: Sequence[Machine], *, use_gpus: bool) -> Iterator[Finding]:
    """Report whether the nodes of a cluster have the same versions, and whether there is a GPU among them."""
    versions = {
        "Python": [_minor_version(machine.python) for machine in machines],
        "Ray": [machine.ray for machine in machines],
        "torch": [machine.probe.torch.partition("+")[0] for machine in machines],
    }
    for name, found in versions.items():
        listing = ", ".join(f"{version} on {machine.name}" for version, machine in zip(found, machines, strict=True))
        if len(set(found)) == 1:
            yield "ok", f"Every node has {name} {found[0]}"
        elif name == "torch":
            yield "warning", f"torch differs, so the last digits of embeddings may: {listing}"
        else:
            yield "PROBLEM", f"{name} differs: {listing}. Run `ray down`, then `ray up`."
    if use_gpus and not any(machine.ray_gpus for machine in machines):
        yield "warning", "No node has a GPU now, so encoders would wait for one. --cpu uses the cores."


def _minor_version(python: str) -> str:
    return ".".join(python.split(".")[:2])


def _check_absent_hosts(head: Machine, addresses: Collection[str]) -> list[Finding]:
    """Return a finding for each host in the cluster file's `worker_ips` that is not among the live `addresses`."""
    path = Path(_LAUNCHER_FILE).expanduser()
    config = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    hosts = [str(host) for host in config.get("provider", {}).get("worker_ips", ())]
    absent = [host for host in hosts if _address_of(host) not in addresses]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_why_absent, head, config.get("auth", {})), absent))


def _address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host


def _why_absent(head: Machine, auth: dict[str, Any], host: str) -> Finding:
    """Log in to `host` over SSH, compare its versions with the head's, and return why it has not joined."""
    command = ["ssh", *(f"-o{option}" for option in _SSH_OPTIONS), "-l", str(auth.get("ssh_user"))]
    if key := auth.get("ssh_private_key"):
        command += ["-i", str(Path(key).expanduser())]
    command += ["--", host, f'~/orch/venv/bin/python -c "{_VERSIONS}"']
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "PROBLEM", f"{host} has not joined, and SSH to it fails: {error}"
    if done.returncode == _SSH_FAILED:
        return "PROBLEM", f"{host} has not joined, and the head cannot log in there: {done.stderr.strip()}"
    if done.returncode:
        needs = f"It needs python{_minor_version(head.python)} with venv, as the head has."
        return "PROBLEM", f"{host} has not joined, as orch is not installed there yet. {needs} {_LOG}"
    python, ray = done.stdout.split()[-2:]
    if (_minor_version(python), ray) != (_minor_version(head.python), head.ray):
        versions = f"it has Python {python} and Ray {ray}, and the head Python {head.python} and Ray {head.ray}"
        return "PROBLEM", f"{host} cannot join: {versions}. Run `ray up` again. {_LOG}"
    return "warning", f"{host} has the right versions, but has not joined yet. {_LOG}"
