"""Checking one machine: its versions, GPUs, disks and access to the Hugging Face Hub."""

import os
import platform
import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from orchestrator.doctor import Finding
from tasks.checkpoints.hub import HubFile
from tasks.errors import WeightsError, counted
from tasks.hardware.cores import usable_cores
from tasks.hardware.machine import Probe, probe_machine

_SPARE_BYTES = 2 * 10**9  # for what is not counted, such as Ray's logs and half-written files


class Disk(NamedTuple):
    """The disk that holds `folder`, which need not exist yet: its `file_system` id and its `free` bytes."""

    folder: str
    file_system: int
    free: int
    is_writable: bool


class Machine(NamedTuple):
    """The software, hardware and Hugging Face Hub access of one machine.

    Attributes:
        name: Its host name.
        python: The version of its Python.
        ray: The version of its Ray.
        cores: How many cores orch may use there.
        probe: The torch version, and the GPUs that torch finds there.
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


def disk_of(folder: Path | str) -> Disk:
    """Return the disk that a folder is on, or would be created on."""
    path = Path(folder).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110 - Path.exists may raise
    is_writable = existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
    return Disk(str(path), existing.stat().st_dev, shutil.disk_usage(existing).free, is_writable)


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
    name, python, ray = socket.gethostname(), platform.python_version(), metadata.version("ray")
    has_token, hub_disk = get_token() is not None, disk_of(constants.HF_HUB_CACHE)
    return Machine(name, python, ray, usable_cores(), probe_machine(), has_token, hub_disk, downloads)


def check_machine(machine: Machine, *, use_gpus: bool) -> Iterator[Finding]:
    """Report one machine's versions and GPUs."""
    torch, gpus, problem = machine.probe
    yield "ok", f"Python {machine.python}, Ray {machine.ray}, torch {torch}; {counted(machine.cores, 'CPU core')}"
    yield "ok", f"It has {'a' if machine.has_token else 'no'} token for the Hugging Face Hub"
    if problem:
        yield "PROBLEM", problem
    if problem or not use_gpus:
        return
    for gpu in gpus:
        if gpu.problem:
            yield "PROBLEM", f"torch cannot use {gpu.name}: {gpu.problem}"
        else:
            yield "ok", f"{gpu.name}: torch computes on it"
    if machine.ray_gpus is not None and machine.ray_gpus != len(gpus) and not any(gpu.problem for gpu in gpus):
        counts = f"Ray counts {counted(machine.ray_gpus, 'GPU')} here, and torch finds {len(gpus)}"
        advice = "Check --num-gpus and CUDA_VISIBLE_DEVICES where `ray start` is run."
        yield "PROBLEM" if machine.ray_gpus > len(gpus) else "warning", f"{counts}. {advice}"
    elif not gpus:
        yield "ok", "It has no NVIDIA GPU"


def check_disks(needs: Sequence[tuple[Disk, int, str]]) -> Iterator[Finding]:
    """Report whether one machine's disks are writable and have enough free space.

    Each of `needs` is a disk, the number of bytes to be written there, and the name of the setting that chooses the
    folder. Needs on the same file system are added up.
    """
    groups: dict[int, list[tuple[Disk, int, str]]] = {}
    for disk, size, setting in needs:
        if size and not disk.is_writable:
            yield "PROBLEM", f"{disk.folder} cannot be written. Change {setting}."
        else:
            groups.setdefault(disk.file_system, []).append((disk, size, setting))
    for group in groups.values():
        disks, sizes, settings = zip(*group, strict=True)
        text = f"{decimal(disks[0].free)} are free for {', '.join(disk.folder for disk in disks)}"
        if sum(sizes):
            text += f"; about {decimal(sum(sizes))} will be written"
        if disks[0].free >= sum(sizes) + _SPARE_BYTES:
            yield "ok", text
        else:
            advice = f"Make room, or change {' or '.join(settings)}."
            yield "PROBLEM" if disks[0].free < sum(sizes) else "warning", f"Only {text}. {advice}"
