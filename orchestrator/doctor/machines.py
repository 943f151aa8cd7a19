"""Checking the machine that this process runs on: its versions, GPUs, disks and access to the Hugging Face Hub."""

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

Writes = Mapping[str, tuple[Path, int]]  # by the setting that chooses a folder, that folder and the bytes to be written

_SPARE_BYTES = 2 * 10**9  # for what is not counted, such as Ray's logs and half-written files


class Machine(NamedTuple):
    """A machine's `name`, its `versions` of Python, Ray and torch, and the `findings` about it."""

    name: str
    versions: Mapping[str, str]
    findings: Sequence[Finding]


def examine_machine(files: Mapping[HubFile, str], writes: Writes, *, use_gpus: bool, ray_gpus: int | None) -> Machine:
    """Check this machine.

    Args:
        files: The files that it needs from the Hub, each with the name of its model.
        writes: What else it would write.
        use_gpus: Whether to check its GPUs.
        ray_gpus: How many GPUs Ray counts here, if this is a node of a cluster.
    """
    from huggingface_hub import constants, get_token

    probe, to_download = probe_machine(), 0
    versions = {"Python": "{}.{}".format(*platform.python_version_tuple()), "Ray": metadata.version("ray")}
    software = f"Python {platform.python_version()}, Ray {versions['Ray']}, torch {probe.torch}"
    findings: list[Finding] = [("ok", f"{software}; {counted(usable_cores(), 'CPU core')}")]
    if probe.problem:
        findings.append(("PROBLEM", probe.problem))
    elif use_gpus:
        findings += _check_gpus(probe, ray_gpus)
    findings.append(("ok", f"It has {'a' if get_token() else 'no'} token for the Hugging Face Hub"))
    for file, model in files.items():
        try:
            if not file.cached():
                size = file.remote_size()
                to_download += size
                findings.append(("ok", f"{model}: its weights can be downloaded ({decimal(size)})"))
        except WeightsError as error:
            findings.append(("PROBLEM", f"model {model!r}: {error}."))
    findings += _check_disks({"HF_HOME": (Path(constants.HF_HUB_CACHE), to_download), **writes})
    return Machine(socket.gethostname(), versions | {"torch": probe.torch.partition("+")[0]}, findings)


def nearest_existing(folder: Path) -> Path:
    """Return a folder if it exists, and otherwise the place in which it would be created."""
    return next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))  # noqa: PTH110 - Path.exists may raise


def is_writable(folder: Path) -> bool:
    """Return whether a folder can be written, or created."""
    return nearest_existing(folder).is_dir() and os.access(nearest_existing(folder), os.W_OK | os.X_OK)


def _check_gpus(probe: Probe, ray_gpus: int | None) -> Iterator[Finding]:
    for name, problem in probe.gpus:
        yield ("PROBLEM", f"torch cannot use {name}: {problem}") if problem else ("ok", f"{name}: torch computes on it")
    if ray_gpus is not None and ray_gpus != len(probe.gpus) and not any(gpu.problem for gpu in probe.gpus):
        counts = f"Ray counts {counted(ray_gpus, 'GPU')} here, and torch finds {len(probe.gpus)}"
        advice = "Check --num-gpus and CUDA_VISIBLE_DEVICES where `ray start` is run."
        yield "PROBLEM" if ray_gpus > len(probe.gpus) else "warning", f"{counts}. {advice}"
    elif not probe.gpus:
        yield "ok", "It has no NVIDIA GPU"


def _check_disks(writes: Writes) -> Iterator[Finding]:
    """Report whether the folders can be written, and whether each file system has room for all that goes there."""
    file_systems: dict[int, list[str]] = {}
    for setting, (folder, size) in writes.items():
        if size and not is_writable(folder):
            yield "PROBLEM", f"{folder} cannot be written. Change {setting}."
        else:
            file_systems.setdefault(nearest_existing(folder).stat().st_dev, []).append(setting)
    for settings in file_systems.values():
        folders, sizes = zip(*(writes[setting] for setting in settings), strict=True)
        free, needed = shutil.disk_usage(nearest_existing(folders[0])).free, sum(sizes)
        text = f"{decimal(free)} are free for {', '.join(map(str, folders))}; about {decimal(needed)} will be written"
        if free >= needed + _SPARE_BYTES:
            yield "ok", text
        else:
            yield (
                "PROBLEM" if free < needed else "warning",
                f"Only {text}. Make room, or change {' or '.join(settings)}.",
            )
