"""Finding out why a host of a cluster file has not joined the cluster. This code runs on the head.

Ray rejects a node whose Python or Ray version differs from the head's, and says so only in a log.
"""

import socket
import subprocess
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from orchestrator.doctor.findings import Finding, Level
from orchestrator.doctor.machines import Machine, minor_version

_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves the cluster file on the head under this name
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "StrictHostKeyChecking=accept-new", "LogLevel=ERROR")
_SSH_FAILED = 255
_ANSWER_SECONDS = 30
_VERSIONS = "import importlib.metadata as m, platform; print(platform.python_version(), m.version('ray'))"
_LOG = "The launcher's log on the head says more: `ray monitor CLUSTER_FILE`."


def check_absent_hosts(head: Machine, addresses: Collection[str]) -> list[Finding]:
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
        return Finding(Level.PROBLEM, f"{host} has not joined, and SSH to it fails: {error}")
    if done.returncode == _SSH_FAILED:
        return Finding(Level.PROBLEM, f"{host} has not joined, and the head cannot log in there: {done.stderr.strip()}")
    if done.returncode:
        needs = f"It needs python{minor_version(head.python)} with venv, as the head has."
        return Finding(Level.PROBLEM, f"{host} has not joined, as orch is not installed there yet. {needs} {_LOG}")
    python, ray = done.stdout.split()[-2:]
    if (minor_version(python), ray) != (minor_version(head.python), head.ray):
        versions = f"it has Python {python} and Ray {ray}, and the head Python {head.python} and Ray {head.ray}"
        return Finding(Level.PROBLEM, f"{host} cannot join: {versions}. Run `ray up` again. {_LOG}")
    return Finding(Level.WARNING, f"{host} has the right versions, but has not joined yet. {_LOG}")
