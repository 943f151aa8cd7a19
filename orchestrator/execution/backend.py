"""The interface to where a command's encoders and cells run: on Ray, or in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar

from orchestrator.cache.files import HashedFile
from orchestrator.execution.computing import CellTask, Computed, SubjectVectors
from orchestrator.execution.networks import Network
from orchestrator.execution.notices import Notices
from tasks.encoders.interface import Profile
from tasks.images.rendering import Rendering

T = TypeVar("T")

GPU_REQUEST = 256  # images
# A function that computes a cell. It is also told how many other cells are waiting to be computed.
Compute = Callable[[CellTask, int], Awaitable[Computed]]


class ImageFiles(Protocol):
    """Numbered image files, such as an `ImageSet`, whose content the driver can `read` or `locate` for a worker."""

    name: str

    def read(self, rows: Sequence[int]) -> list[bytes]: ...
    def locate(self, rows: Sequence[int]) -> Sequence[HashedFile | bytes]: ...


class Replica(ABC):
    """One loaded copy of a pass's networks."""

    @abstractmethod
    async def decode(self, network: str, images: ImageFiles, rows: Sequence[int], rendering: Rendering) -> list[Any]:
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
