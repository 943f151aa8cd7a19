"""Checking a cluster from its head: whether its nodes agree, and why a host of the cluster file has not joined.

Ray rejects a node whose Python or Ray version differs from the head's, and says so only in a log.
"""

import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from orchestrator.doctor import Finding
from orchestrator.doctor.machines import Machine, Writes, examine_machine
from tasks.checkpoints.hub import HubFile
from tasks.errors import first_line

_NODE_SECONDS, _SSH_SECONDS = 240.0, 30  # within which a node, and a host that has not joined, must answer
_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves the cluster file on the head under this name
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "StrictHostKeyChecking=accept-new", "LogLevel=ERROR")
_SSH_FAILED = 255
_VERSIONS = "import importlib.metadata as m, sys; print('%d.%d' % sys.version_info[:2], m.version('ray'))"
_LOG = "The launcher's log on the head says more: `ray monitor CLUSTER_FILE`."


def examine_cluster(
    files: Mapping[HubFile, str], writes: Writes, *, use_gpus: bool
) -> tuple[list[Machine], list[Finding]]:
    """Return the nodes that answer, with the driver's node first, and the findings about the cluster as a whole."""
    from orchestrator.execution.resources import Node, on_every_node

    def examine(node: Node, is_driver: bool) -> Machine:
        embeds = node.gpus or not use_gpus
        needed = {file: model for file, model in files.items() if is_driver or (embeds and file.is_for_workers)}
        found = examine_machine(needed, writes if is_driver else {}, use_gpus=use_gpus, ray_gpus=node.gpus)
        return found._replace(name=f"{found.name} ({node.address})")

    answers = on_every_node(examine, _NODE_SECONDS)
    machines = [answer for answer in answers.values() if isinstance(answer, Machine)]
    findings = list(check_agreement(machines))
    for node, answer in answers.items():
        if isinstance(answer, Exception):
            cause = f"{node.address} cannot run orch ({first_line(answer)})"
            findings.append(("PROBLEM", f"{cause}. Run `ray down`, then `ray up`."))
    if use_gpus and not any(node.gpus for node in answers):
        findings.append(("warning", "No node has a GPU now, so encoders would wait for one. --cpu uses the cores."))
    path, joined = Path(_LAUNCHER_FILE).expanduser(), {node.address for node in answers}
    config = yaml.safe_load(path.read_bytes()) if machines and path.is_file() else {}
    hosts = map(str, config.get("provider", {}).get("worker_ips", ()))
    absent = [host for host in hosts if _address_of(host) not in joined]
    with ThreadPoolExecutor() as pool:
        findings += pool.map(lambda host: _why_absent(host, config.get("auth", {}), machines[0].versions), absent)
    return machines, findings


def check_agreement(machines: Sequence[Machine]) -> Iterator[Finding]:
    """Report whether the nodes of a cluster have the same versions."""
    for name, version in machines[0].versions.items() if machines else ():
        listing = ", ".join(f"{machine.versions[name]} on {machine.name}" for machine in machines)
        if all(machine.versions[name] == version for machine in machines):
            yield "ok", f"Every node has {name} {version}"
        elif name == "torch":
            yield "warning", f"torch differs, so the last digits of embeddings may: {listing}"
        else:
            yield "PROBLEM", f"{name} differs: {listing}. Run `ray down`, then `ray up`."


def _address_of(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def _why_absent(host: str, auth: dict[str, Any], head: Mapping[str, str]) -> Finding:
    """Log in to `host` over SSH, compare its versions with those of the `head`, and return why it has not joined."""
    command = ["ssh", "-n", *(f"-o{option}" for option in _SSH_OPTIONS), "-l", str(auth.get("ssh_user"))]
    if key := auth.get("ssh_private_key"):
        command += ["-i", str(Path(key).expanduser())]
    command += ["--", host, f'~/orch/venv/bin/python -c "{_VERSIONS}"']
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SSH_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "PROBLEM", f"{host} has not joined, and SSH to it fails: {error}"
    if done.returncode == _SSH_FAILED:
        return "PROBLEM", f"{host} has not joined, and the head cannot log in there: {done.stderr.strip()}"
    if done.returncode:
        needs = f"It needs python{head['Python']} with venv, as the head has."
        return "PROBLEM", f"{host} has not joined, as orch is not installed there yet. {needs} {_LOG}"
    python, ray = done.stdout.split()[-2:]
    if (python, ray) != (head["Python"], head["Ray"]):
        versions = f"it has Python {python} and Ray {ray}, and the head Python {head['Python']} and Ray {head['Ray']}"
        return "PROBLEM", f"{host} cannot join: {versions}. Run `ray up` again. {_LOG}"
    return "warning", f"{host} has the right versions, but has not joined yet. {_LOG}"
