"""Checking that what a sweep will write fits on its disks."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from orchestrator.doctor.findings import Finding, Level

_SPARE_BYTES = 2 * 10**9  # for what is not counted, such as Ray's logs and half-written files


@dataclass(frozen=True)
class Disk:
    """A `folder`, which need not exist yet; the id of its `file_system`; and the bytes that are `free` there."""

    folder: str
    file_system: int
    free: int
    is_writable: bool


def disk_of(folder: Path | str) -> Disk:
    """Look at the disk that a folder is on, or would be made on."""
    path = Path(folder).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110 - Path's may raise
    is_writable = existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
    return Disk(str(path), existing.stat().st_dev, shutil.disk_usage(existing).free, is_writable)


def check_disks(needs: Sequence[tuple[Disk, int, str]]) -> Iterator[Finding]:
    """Report on one machine's disks. Each need is a disk, the bytes that go there, and the setting that moves them."""
    groups: dict[int, list[tuple[Disk, int, str]]] = {}
    for disk, size, setting in needs:
        if size and not disk.is_writable:
            yield Finding(Level.PROBLEM, f"{disk.folder} cannot be written. Change {setting}.")
        else:
            groups.setdefault(disk.file_system, []).append((disk, size, setting))
    for group in groups.values():
        disks, sizes, settings = zip(*group, strict=True)
        text = f"{decimal(disks[0].free)} are free for {', '.join(disk.folder for disk in disks)}"
        if sum(sizes):
            text += f"; about {decimal(sum(sizes))} will be written"
        if disks[0].free >= sum(sizes) + _SPARE_BYTES:
            yield Finding(Level.OK, text)
        else:
            level = Level.PROBLEM if disks[0].free < sum(sizes) else Level.WARNING
            yield Finding(level, f"Only {text}. Make room, or change {' or '.join(settings)}.")
