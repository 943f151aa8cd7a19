"""Unpacking a zip or tar archive so that nothing lands outside the target folder and no partial file remains."""

import fnmatch
import os
import posixpath
import shutil
import stat
import tarfile
import zlib
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile

from orchestrator import events
from orchestrator.downloads.origins import Archive
from tasks.atomic import StorageError
from tasks.checkpoints.guard import content_digest
from tasks.errors import first_line
from tasks.textfile import is_web_page

_DAMAGE_ERRORS = (BadZipFile, tarfile.TarError, BadGzipFile, LZMAError, zlib.error, EOFError, NotImplementedError)


def unpack(archive: Archive, folder: Path, path: Path) -> str | None:
    """Add the files of the copy of an archive at `path` to `folder`. Existing files are not overwritten.

    Returns:
        None, or else why nothing was added, as a phrase that follows the file's name, such as "is empty".

    Raises:
        StorageError: If the files do not fit on the disk, or cannot be written.
    """
    with path.open("rb") as file:
        start = file.read(64)
    if not start or is_web_page(start):
        return "is a web page, not an archive" if start else "is empty"
    if archive.sha256 and (found := content_digest(path)) != archive.sha256:
        return f"has the wrong checksum (SHA-256 {found}, not {archive.sha256})"
    staging = folder / ".unpacking"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        with ZipFile(path) if start.startswith(b"PK") else tarfile.open(path) as opened:
            members = _members(opened)
            if flaw := _flaw_of(members, archive.marker):
                return flaw
            if (size := sum(size for _, size, _ in members)) > (free := shutil.disk_usage(folder).free):
                raise StorageError(f"{path} unpacks to {size:,} bytes, and {folder} has room for {free:,}.")
            events.note(f"Unpacking {size:,} bytes into {folder}")
            opened.extractall(staging)
        shutil.rmtree(staging / "__MACOSX", ignore_errors=True)
        _merge(staging / archive.inner, folder)
    except _DAMAGE_ERRORS as error:
        return f"is cut off, damaged or no archive ({first_line(error)})"
    except OSError as error:
        raise StorageError(f"cannot unpack {path} into {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return None


def _members(opened: ZipFile | tarfile.TarFile) -> list[tuple[str, int, bool]]:
    """Return the name and the size of each of an archive's members, and whether it is a plain file or a folder."""
    if isinstance(opened, ZipFile):
        return [(each.filename, each.file_size, not stat.S_ISLNK(each.external_attr >> 16)) for each in opened.filelist]
    opened.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on
    members = [(each.name, each.size, each.isfile() or each.isdir()) for each in opened]
    while opened.fileobj.read(1 << 20):  # a compressed stream's checksum is at its very end
        pass
    return members


def _flaw_of(members: list[tuple[str, int, bool]], marker: str) -> str | None:
    """Say why an archive's members are unsafe or not those expected. The libraries would silently rename some."""
    for name, _, is_plain in members:
        if not is_plain:
            return f"holds a link or a device, {name!r}"
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            return f"holds {name!r}, which would lie outside the folder"
    names = (posixpath.normpath(name) for name, *_ in members)
    return None if fnmatch.filter(names, marker) else f"holds nothing like {marker}"


def _merge(source: Path, folder: Path) -> None:
    """Move the entries of `source` into `folder`, without overwriting any.

    Folders move before files, because a later run takes the small files beside them as proof that unpacking finished.
    """
    for entry in sorted(source.iterdir(), key=Path.is_file):
        if not os.path.lexists(target := folder / entry.name):
            entry.rename(target)
        elif entry.is_dir() and target.is_dir():
            _merge(entry, target)
