"""Unpacking a zip or tar archive so that nothing lands outside the target folder and no partial file remains."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path, PurePosixPath, PureWindowsPath
from tarfile import TarError
from zipfile import BadZipFile

from tasks.atomic import StorageError
from tasks.errors import InputError, first_line
from tasks.textfile import is_web_page

_DAMAGE_ERRORS = (BadZipFile, TarError, BadGzipFile, LZMAError, zlib.error, EOFError, NotImplementedError)


class BadArchiveError(InputError):
    """An archive is damaged or unsafe. `flaw` is a phrase that follows the archive's name, such as "is empty"."""

    def __init__(self, path: Path, flaw: str) -> None:
        super().__init__(f"{path} {flaw}. Nothing of it was unpacked.")
        self.flaw = flaw


@dataclass(frozen=True)
class Member:
    """A plain file in an archive."""

    name: PurePosixPath
    size: int
    extract_into: Callable[[Path], object]


@contextmanager
def members_of(path: Path) -> Iterator[list[Member]]:
    """Yield the list of an archive's files, after checking that all are safe to extract.

    `zipfile` and `tarfile` would silently rename a path that leads outside the folder, and accept some links. This
    function refuses the whole archive instead.

    Raises:
        BadArchiveError: If the file is not an intact archive, or holds a link, a device or a path that leads outside.
    """

    def member(name: str, is_plain: bool, size: int, extract_into: Callable[[Path], object]) -> Member:
        if not is_plain:
            raise BadArchiveError(path, f"holds a link or a device, {name!r}")
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise BadArchiveError(path, f"holds {name!r}, which would lie outside the folder")
        return Member(PurePosixPath(name), size, extract_into)

    with path.open("rb") as file:
        start = file.read(64)
    if not start or is_web_page(start):
        raise BadArchiveError(path, "is a web page, not an archive" if start else "is empty")
    try:
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as zipped:
                yield [
                    member(i.filename, not stat.S_ISLNK(i.external_attr >> 16), i.file_size, partial(zipped.extract, i))
                    for i in zipped.infolist()
                    if not i.is_dir()
                ]
        else:
            with tarfile.open(path) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on
                files = [info for info in tar if not info.isdir()]
                while tar.fileobj.read(1 << 20):  # a compressed stream's checksum is at its very end
                    pass
                yield [member(i.name, i.isfile(), i.size, partial(tar.extract, i, set_attrs=False)) for i in files]
    except _DAMAGE_ERRORS as error:
        raise BadArchiveError(path, f"is cut off, damaged or no archive ({first_line(error)})") from None


def unpack(path: Path, folder: Path, inner: str, advance: Callable[[int, int], None]) -> None:
    """Add the files in the archive's folder `inner` to `folder`. Existing files are not overwritten.

    `advance` is called after each file with the number of files extracted and their total.

    Raises:
        BadArchiveError: If the archive is unsafe or damaged.
        StorageError: If the files do not fit on the disk, or cannot be written.
    """
    staging = folder / ".unpacking"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        with members_of(path) as members:
            wanted = [m for m in members if m.name.is_relative_to(inner) and "__MACOSX" not in m.name.parts]
            if (size := sum(member.size for member in wanted)) > (free := shutil.disk_usage(folder).free):
                raise StorageError(f"{path} unpacks to {size:,} bytes, and {folder} has room for {free:,}.")
            for done, member in enumerate(wanted, start=1):
                member.extract_into(staging)
                advance(done, len(wanted))
        if wanted:
            _merge(staging / inner, folder)
    except OSError as error:
        raise StorageError(f"cannot unpack {path} into {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _merge(source: Path, folder: Path) -> None:
    """Move the entries of `source` into `folder`, without overwriting any.

    Folders move before files, because a later run takes the small files beside them as proof that unpacking finished.
    """
    for entry in sorted(source.iterdir(), key=Path.is_file):
        if not os.path.lexists(target := folder / entry.name):
            entry.rename(target)
        elif entry.is_dir() and target.is_dir():
            _merge(entry, target)
