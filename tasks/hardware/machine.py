"""What torch can do on this machine, for a process that must not import torch or start CUDA itself."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

_PROBE_SECONDS = 180


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU.

    Attributes:
        name: What to call it.
        flops: Its floating-point operations a second, in a large float32 product.
        best_flops: The same in its quickest precision.
        problem: Why torch cannot use it, and what mends that.
    """

    name: str
    flops: float = 0.0
    best_flops: float = 0.0
    problem: str | None = None


@dataclass(frozen=True)
class Probe:
    """The version of torch, and the devices as it finds them. If torch itself fails, that is the CPU's problem."""

    torch: str | None
    cpu: Device
    gpus: Sequence[Device] = ()


def probe_machine() -> Probe:
    """Run `tasks.hardware.probe` in a process of its own."""
    command = [sys.executable, "-P", "-m", "tasks.hardware.probe"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Probe(None, Device("CPU", problem=f"torch did not answer in {_PROBE_SECONDS} s. A GPU may be stuck."))
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        return Probe(None, Device("CPU", problem=f"torch does not run ({last}). Install it again."))
    found = json.loads(done.stdout.splitlines()[-1])
    return Probe(found["torch"], Device(**found["cpu"]), [Device(**gpu) for gpu in found["gpus"]])
