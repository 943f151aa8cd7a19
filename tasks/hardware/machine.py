"""Finding out what torch can do on this machine, from a process that must not import torch or start CUDA."""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

_PROBE_SECONDS = 180


class Gpu(NamedTuple):
    """A GPU's `name`. If torch cannot use it, `problem` says why, and how to fix that."""

    name: str
    problem: str | None


class Probe(NamedTuple):
    """The version of `torch` and the `gpus` that it finds, or else the `problem` that keeps torch from running."""

    torch: str = "unknown"
    gpus: Sequence[Gpu] = ()
    problem: str | None = None


def probe_machine() -> Probe:
    """Run `tasks.hardware.devices` in a subprocess, and return what it finds."""
    command = [sys.executable, "-P", "-m", "tasks.hardware.devices"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Probe(problem=f"torch did not answer in {_PROBE_SECONDS} s. A GPU may be stuck.")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        return Probe(problem=f"torch does not run ({last}). Install it again.")
    version, gpus = json.loads(done.stdout.splitlines()[-1])
    return Probe(version, [Gpu(*gpu) for gpu in gpus])
