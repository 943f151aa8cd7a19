"""Finding out what torch can do on this machine, from a process that must not import torch or start CUDA."""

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
        name: The name to show to the user.
        flops: Floating-point operations per second, measured on a large float32 matrix product.
        best_flops: Floating-point operations per second in the device's quickest precision.
        problem: Why torch cannot use the device, and how to fix that. None if the device works.
    """

    name: str
    flops: float = 0.0
    best_flops: float = 0.0
    problem: str | None = None


@dataclass(frozen=True)
class Probe:
    """The version of torch, and the devices that it finds. A failure of torch itself is reported in `cpu.problem`."""

    torch: str | None
    cpu: Device
    gpus: Sequence[Device] = ()


def probe_machine() -> Probe:
    """Run `tasks.hardware.probe` in a subprocess, and return what it finds."""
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
