"""The interface to where a command's encoders and cells run: on Ray, or in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple, TypeVar

from orchestrator import events
from orchestrator.cache.files import File, content_of
from orchestrator.execution.computing import CellTask, Computed, SubjectVectors
from orchestrator.execution.networks import Network
from tasks.encoders.interface import Profile
from tasks.images.decoding import Rendering

T = TypeVar("T")

GPU_REQUEST = 256  # images
# A function that computes a cell. It is also told how many other cells are waiting to be computed.
Compute = Callable[[CellTask, int], Awaitable[Computed]]


class Notices:
    """A collector that shows each warning once and adds it to the list `kept`, which a sweep saves with its run."""

    def __init__(self) -> None:
        self.kept: list[str] = []
        self._shown: set[str] = set()
        self._unused_gpus: list[str] = []

    def about(self, subject: str, notice: str | None) -> None:
        """Warn that `notice`, if there is one, applies to `subject`, which names a cell or a model.

        A notice is shown for its first subject only, but is added to `kept` for every subject.
        """
        if notice and (message := f"{subject} {notice}") not in self.kept:
            self.kept.append(message)
            if notice not in self._shown:
                self._shown.add(notice)
                events.warn(message)

    def unused_gpu(self, message: str) -> None:
        """Warn that a GPU lies idle while a CPU does its work. That can cost days, so it is said again at the end."""
        if message not in self._unused_gpus:
            self._unused_gpus.append(message)
            self.kept.append(message)
            events.warn(message, kind="GPU NOT USED")

    def repeat(self) -> None:
        """Show the first warning about an unused GPU again, as progress output may have pushed it off the screen."""
        for message in self._unused_gpus[:1]:
            events.warn(message, kind="GPU NOT USED")


class Images(NamedTuple):
    """The numbered image files of the dataset `name`, and the `rendering` by which they become pictures."""

    name: str
    locate: Callable[[int], File]
    rendering: Rendering

    def read(self, rows: Sequence[int]) -> list[bytes | None]:
        return [content_of(self.locate(row)) for row in rows]


class Replica(ABC):
    """One loaded copy of a pass's networks."""

    @abstractmethod
    async def decode(self, network: str, images: Images, rows: Sequence[int]) -> list[Any]:
        """Decode images for a network, on its machine. Return chunks of them, which only `call` can use."""

    @abstractmethod
    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `LoadedNetworks`, and return its result."""


class Encoders(ABC):
    """All the replicas of a pass's networks.

    Attributes:
        profiles: Each network's profile, by name.
        request_size: How many images to give a replica at once.
        answered: How many requests each node has answered, by node id.
        bytes_sent: How many bytes of image files the driver has sent to nodes that do not see them.
    """

    request_size: int

    def __init__(self, notices: Notices) -> None:
        self.notices, self.profiles = notices, dict[str, Profile]()
        self.answered, self.bytes_sent = Counter[str](), 0

    @property
    def has_gpu(self) -> bool:
        return all(profile.device == "cuda" for profile in self.profiles.values())

    @abstractmethod
    async def run(self, request: Callable[[Replica], Awaitable[T]]) -> T:
        """Return `request(replica)`, once a replica has room for it. Requests are served in the order of the calls.

        If the replica's process dies, the request is made again, so it must have no effect but its result.
        """

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `LoadedNetworks` on any replica."""
        return await self.run(lambda replica: replica.call(method, *arguments))

    def share(self, value: Any) -> Any:
        """Return a stand-in for a large argument, which is cheap to send with many calls."""
        return value

    def count(self, kind: str, label: str, inputs: int) -> None:  # noqa: B027 - overriding it is optional
        """Add embedded `images` or `texts` to the metrics of a dashboard."""


class Backend(ABC):
    """Where a command's encoders and cells run."""

    def __init__(self, notices: Notices) -> None:
        self.notices = notices

    @abstractmethod
    def encoders(self, networks: Sequence[Network]) -> AbstractAsyncContextManager[Encoders]:
        """Return a context in which some networks are loaded together."""

    @abstractmethod
    def holding(self, read: Callable[[], SubjectVectors]) -> AbstractAsyncContextManager[Compute]:
        """Return a context in which the vectors that `read` gives are in memory, and cells can be computed on them."""

    def hardware(self) -> dict[str, Any]:
        """Describe the machines that did the work, besides the driver's, for the run's record."""
        return {}


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a group of asyncio tasks. The first error in it cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
