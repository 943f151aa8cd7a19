"""Checking each machine's versions, GPUs and access to the Hugging Face Hub."""

import platform
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from orchestrator.doctor.disks import Disk, disk_of
from orchestrator.doctor.findings import Finding, Level
from tasks.checkpoints.hub import HubFile
from tasks.errors import WeightsError, counted
from tasks.hardware.cores import usable_cores
from tasks.hardware.machine import Device, Probe, probe_machine


@dataclass(frozen=True)
class Machine:
    """The software, hardware and Hugging Face Hub access of one machine.

    Attributes:
        name: Its host name.
        python: The version of its Python.
        ray: The version of its Ray.
        cores: How many cores orch may use there.
        probe: The torch version, and the devices that torch finds there.
        has_token: Whether it has a token for the Hugging Face Hub.
        hub_disk: The disk that holds its downloads from the Hub.
        downloads: For each file that it lacks, the size in bytes, or else why the file cannot be downloaded.
        ray_gpus: How many GPUs Ray counts there, if it is a node of a cluster.
    """

    name: str
    python: str
    ray: str
    cores: int
    probe: Probe
    has_token: bool
    hub_disk: Disk
    downloads: Mapping[HubFile, int | str]
    ray_gpus: int | None = None

    @property
    def usable_gpus(self) -> list[Device]:
        return [gpu for gpu in self.probe.gpus if not gpu.problem][: self.ray_gpus]


def examine_machine(files: Sequence[HubFile]) -> Machine:
    """Describe the machine that this process runs on, and check which of the Hub `files` it must download."""
    from huggingface_hub import constants, get_token

    downloads: dict[HubFile, int | str] = {}
    for file in files:
        try:
            if not file.cached():
                downloads[file] = file.remote_size()
        except WeightsError as error:
            downloads[file] = str(error)
    return Machine(
        name=socket.gethostname(),
        python=platform.python_version(),
        ray=metadata.version("ray"),
        cores=usable_cores(),
        probe=probe_machine(),
        has_token=get_token() is not None,
        hub_disk=disk_of(constants.HF_HUB_CACHE),
        downloads=downloads,
    )


def check_machine(machine: Machine, *, use_gpus: bool = True) -> Iterator[Finding]:
    """Report one machine's versions and devices."""
    probe = machine.probe
    versions = f"Python {machine.python}, Ray {machine.ray}, torch {probe.torch or 'unknown'}"
    yield Finding(Level.OK, f"{versions}; {counted(machine.cores, 'CPU core')}")
    yield Finding(Level.OK, f"It has {'a' if machine.has_token else 'no'} token for the Hugging Face Hub")
    if probe.cpu.problem:
        yield Finding(Level.PROBLEM, probe.cpu.problem)
    if probe.cpu.problem or not use_gpus:
        return
    for gpu in probe.gpus:
        if gpu.problem:
            yield Finding(Level.PROBLEM, f"torch cannot use {gpu.name}: {gpu.problem}")
        else:
            yield Finding(Level.OK, f"{gpu.name}: torch computes on it, at {gpu.best_flops / 1e12:,.0f} TFLOP/s")
    if machine.ray_gpus not in (None, len(probe.gpus)) and not any(gpu.problem for gpu in probe.gpus):
        counts = f"Ray counts {counted(machine.ray_gpus or 0, 'GPU')} here, and torch finds {len(probe.gpus)}"
        level = Level.PROBLEM if (machine.ray_gpus or 0) > len(probe.gpus) else Level.WARNING
        yield Finding(level, f"{counts}. Check --num-gpus and CUDA_VISIBLE_DEVICES where `ray start` is run.")
    elif not probe.gpus:
        yield Finding(Level.OK, "It has no NVIDIA GPU")


def check_agreement(machines: Sequence[Machine], *, use_gpus: bool = True) -> Iterator[Finding]:
    """Report whether the nodes of a cluster have the same versions, and whether there is a GPU among them."""
    versions = {
        "Python": [minor_version(machine.python) for machine in machines],
        "Ray": [machine.ray for machine in machines],
        "torch": [str(machine.probe.torch).partition("+")[0] for machine in machines],
    }
    for name, found in versions.items():
        listing = ", ".join(f"{version} on {machine.name}" for version, machine in zip(found, machines, strict=True))
        if len(set(found)) == 1:
            yield Finding(Level.OK, f"Every node has {name} {found[0]}")
        elif name == "torch":
            yield Finding(Level.WARNING, f"torch differs, so the last digits of embeddings may: {listing}")
        else:
            yield Finding(Level.PROBLEM, f"{name} differs: {listing}. Run `ray down`, then `ray up`.")
    if use_gpus and not any(machine.ray_gpus for machine in machines):
        yield Finding(Level.WARNING, "No node has a GPU now, so encoders would wait for one. --cpu uses the cores.")


def minor_version(python: str) -> str:
    """Return `3.11` for `3.11.7`."""
    return ".".join(python.split(".")[:2])
