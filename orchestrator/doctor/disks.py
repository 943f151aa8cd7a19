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
    """The disk that holds `folder`, which need not exist yet: its `file_system` id and its `free` bytes."""

    folder: str
    file_system: int
    free: int
    is_writable: bool


def disk_of(folder: Path | str) -> Disk:
    """Return the disk that a folder is on, or would be created on."""
    path = Path(folder).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110 - Path.exists may raise
    is_writable = existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
    return Disk(str(path), existing.stat().st_dev, shutil.disk_usage(existing).free, is_writable)


def check_disks(needs: Sequence[tuple[Disk, int, str]]) -> Iterator[Finding]:
    """Yield findings on whether one machine's disks are writable and have enough free space.

    Each of `needs` is a disk, the number of bytes to be written there, and the name of the setting that chooses the
    folder. Needs on the same file system are added up.
    """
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
