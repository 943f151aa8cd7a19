"""An index from a file's path, size and times to its content hash, so that unchanged files are not read again."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from orchestrator.cache.keys import digest_bytes, digest_of, read_checked_json, write_checked_json
from tasks.images.decoding import PixelRange, Quirk, examine

_INDEX_VERSION = 3  # part of each index's file name, so indexes with other entries are ignored until pruned
_READERS = 8
_CHUNK = 256
MOST_IMAGE_BYTES = 1 << 30

_Entry = tuple[str, int, str, str | None, int, Sequence[float] | None]
# Other work to do while files are being read in the background. It is given their number.
Meanwhile = Callable[[int], None] | None


class Check(IntEnum):
    """How thoroughly a file is checked as an image, in addition to being hashed."""

    NONE = 0
    IMAGE_HEADER = 1
    IMAGE_PIXELS = 2


class FileFacts(NamedTuple):
    """The result of examining a file.

    A usable file has a content hash, `digest`. Any other has a `flaw`: a phrase that follows the file's name, such as
    "is missing". `quirks` are the ways in which an image as displayed differs from its stored pixels. An image of
    more than 8 bits has a `pixel_range`, from its darkest value to its brightest.
    """

    digest: str = ""
    flaw: str | None = None
    quirks: Quirk = Quirk.NONE
    pixel_range: PixelRange | None = None


class HashedFile(NamedTuple):
    """A file's absolute `path`, with the `size` and the content hash, `digest`, that it had when it was examined."""

    path: str
    size: int
    digest: str

    def read(self) -> bytes | None:
        """Return the content at `path` on this machine, or None unless it is the content that was hashed."""
        # Each system call hands Python's lock to an encoder's other threads, so there are as few as possible.
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not block
            try:
                content = os.read(descriptor, self.size + 1)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return content if digest_bytes(content) == self.digest else None


File = HashedFile | bytes | None  # a file to read, its content, or None for one that has changed since it was hashed


def content_of(file: File) -> bytes | None:
    """Return a file's content, reading it if need be, or None if that is no longer the content that was hashed."""
    return file.read() if isinstance(file, HashedFile) else file


class FileIndex:
    """The content hashes of the files under one folder. With `read_only`, new hashes are not saved."""

    def __init__(self, indexes: Path, folder: Path, *, read_only: bool = False) -> None:
        self._folder, self._read_only = os.path.realpath(folder), read_only
        self._path = indexes / digest_of([_INDEX_VERSION, self._folder])[:32]
        # For each file name: its stamp, the `Check` that was made, its digest, its flaw, its quirks and its range.
        self._entries: dict[str, _Entry] = read_checked_json(self._path) or {}

    @property
    def is_empty(self) -> bool:
        """Whether no file of the folder has been hashed."""
        return not self._entries

    def recall(self, names: Sequence[str], check: Check) -> list[FileFacts | None]:
        """Return each file's facts from the index, without reading the file.

        The entry is None for a file that is new, has changed, or was checked less thoroughly than `check`.
        """
        return [self._recall(name, check) for name in names]

    def examine(
        self,
        names: Sequence[str],
        check: Check,
        advance: Callable[[int], None] = lambda count: None,
        meanwhile: Meanwhile = None,
    ) -> list[FileFacts]:
        """Return each file's facts, reading the files for which `recall` has none.

        `advance` is called with the number of files finished since its last call.
        """
        findings = self.recall(names, check)
        unknown = [place for place, finding in enumerate(findings) if finding is None]
        advance(len(names) - len(unknown))

        def read(places: Sequence[int]) -> int:
            for place in places:
                findings[place] = self._examine(names[place], check)
            return len(places)

        pool, step = ThreadPoolExecutor(_READERS), min(len(unknown) // (4 * _READERS) + 1, _CHUNK)
        try:
            counts = pool.map(read, [unknown[start : start + step] for start in range(0, len(unknown), step)])
            if meanwhile:
                meanwhile(len(unknown))
            for count in counts:
                advance(count)
        finally:  # an interrupted run keeps what it hashed
            pool.shutdown(cancel_futures=True)
            if unknown and not self._read_only:
                write_checked_json(self._path, self._entries)
        return [finding for finding in findings if finding is not None]

    def locate(self, name: str) -> HashedFile:
        """Return what any process needs to read a hashed file. The file is not touched."""
        stamp, _, digest, *_ = self._entries[name]
        return HashedFile(os.path.join(self._folder, name), int(stamp.partition(":")[0]), digest)  # noqa: PTH118

    def _recall(self, name: str, check: Check) -> FileFacts | None:
        try:
            status = os.stat(os.path.join(self._folder, name))  # noqa: PTH116, PTH118 - Path is several times slower
        except OSError as error:
            return _unreadable(error)
        if not stat.S_ISREG(status.st_mode):
            return FileFacts(flaw="is not a file")
        if check and status.st_size > MOST_IMAGE_BYTES:
            return FileFacts(flaw=f"is too large (the limit is {MOST_IMAGE_BYTES:,} bytes)")
        stamp, checked, digest, flaw, quirks, ends = self._entries.get(name, ("", 0, "", None, 0, None))
        if stamp != stamp_of(status) or (checked < check and not flaw):
            return None
        if flaw and check:
            return FileFacts(flaw=flaw)
        return FileFacts(digest, None, Quirk(quirks), PixelRange(*ends) if ends else None)

    def _examine(self, name: str, check: Check) -> FileFacts:
        try:
            with io.FileIO(os.path.join(self._folder, name)) as file:  # noqa: PTH118
                stamp = stamp_of(status := os.fstat(file.fileno()))  # taken first: a later write then shows as a change
                _wait_for_next_timestamp(status.st_ctime_ns)
                if check:
                    content = file.readall()
                    digest = digest_bytes(content)
                    flaw, quirks, ends = examine(content, thorough=check == Check.IMAGE_PIXELS)
                else:
                    digest, flaw, quirks, ends = hashlib.file_digest(file, "sha256").hexdigest(), None, Quirk.NONE, None
        except OSError as error:
            return _unreadable(error)
        self._entries[name] = stamp, check, digest, flaw, int(quirks), ends
        return FileFacts(flaw=flaw) if flaw else FileFacts(digest, None, quirks, ends)


def _unreadable(error: OSError) -> FileFacts:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return FileFacts(flaw="is missing" if missing else f"is unreadable ({error.strerror})")


def stamp_of(status: os.stat_result) -> str:
    """Return a string of a file's size and times, which changes whenever the file does."""
    # The change time catches a copy that keeps the size and the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _wait_for_next_timestamp(changed_ns: int) -> None:
    """Wait until another write to a file that changed at `changed_ns` would get a different timestamp.

    Some file systems count time in steps of one or two seconds.
    """
    tick = 0.01 if changed_ns % 10**9 else 2.0
    if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
        time.sleep(tick - age)
