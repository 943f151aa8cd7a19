"""Getting image files to an encoder's actor.

An actor is first given only each file's path and hash, and reads the file itself. If its node does not have exactly
that content at that path, the driver reads the dataset's files for that node and sends them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import cast

from orchestrator import events
from orchestrator.cache.files import HashedFile
from orchestrator.sources.images import ImageSet

Files = Sequence[HashedFile | bytes]

# A network disk answers several readers at once, but many would contend for Python's global interpreter lock.
_READERS, _FILES_PER_READER = 4, 128
_READING_SECONDS = 120.0  # a node that takes longer over one request has a network disk that hangs


@dataclass(frozen=True)
class NotShared:
    """An actor's answer if its node cannot read the file at `path` in time, or finds another content there."""

    path: str


class ImageSender:
    """The driver's side of the transfer of one dataset's images."""

    def __init__(self, dataset: ImageSet) -> None:
        self.dataset = dataset
        self._nodes_without: set[str] = set()

    def files_for(self, node: str, rows: Sequence[int]) -> Files:
        """Return the images in `rows` as the actors of a node need them.

        Raises:
            InputError: If the driver has to read a file, and finds that it has changed since it was hashed.
        """
        return self.dataset.read(rows) if node in self._nodes_without else self.dataset.locate(rows)

    def send_from_now_on(self, node: str, answer: NotShared) -> None:
        """Note that a node cannot read the images itself. The user is told of the first such node."""
        if not self._nodes_without:
            events.note(f"Sending the images of {self.dataset.name} to the nodes that do not share {answer.path}")
        self._nodes_without.add(node)


def read_files(files: Files) -> list[bytes] | NotShared:
    """Return the content of each file on an actor's node, if all of it is what the driver hashed."""

    def read(start: int) -> list[bytes | None]:
        return [file if isinstance(file, bytes) else file.read() for file in files[start : start + _FILES_PER_READER]]

    if all(isinstance(file, bytes) for file in files):
        return cast(list[bytes], files)
    readers, contents = ThreadPoolExecutor(_READERS), list[bytes | None]()
    with suppress(TimeoutError):
        for part in readers.map(read, range(0, len(files), _FILES_PER_READER), timeout=_READING_SECONDS):
            contents += part
    readers.shutdown(wait=False)
    for file, content in zip_longest(files, contents):
        if content is None and isinstance(file, HashedFile):
            return NotShared(file.path)
    return [content for content in contents if content is not None]
