"""The interface to where a command's encoders and cells run: on Ray, or in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from orchestrator.execution.cells import Executor
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.loaded_model import Model
from orchestrator.execution.notices import Notices
from orchestrator.execution.reading import VectorReader
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.encoders.interface import Profile

LARGEST_REQUEST = 512  # images; a second or so of a GPU's work
MOST_WEIGHTS_TOGETHER = 10 << 30  # bytes


@dataclass
class Call:
    """A request to call one `method` of any copy of a model.

    Attributes:
        model: The model's name.
        method: The name of a method of `LoadedModel`.
        name: The call's label in Ray's dashboard.
        arguments: A function that builds the arguments. It is called only when a copy is nearly free.
        receive: A coroutine function that is given the call's result.
        images: A dataset's sender and some of its rows, if the method's first argument is those images' files.
        crashes: How many times an actor has died during this call.
    """

    model: str
    method: str
    name: str
    arguments: Callable[[], tuple[Any, ...]]
    receive: Callable[[Any], Awaitable[None]]
    images: tuple[ImageSender, Sequence[int]] | None = None
    crashes: int = 0


class Encoders(ABC):
    """The running copies of a model, or of several that are loaded side by side.

    Attributes:
        profiles: Each loaded model's curvature and kind of device.
        answered: How many requests each node has answered, by node id.
        bytes_sent: How many bytes of image files the driver has sent with those requests.
    """

    _cpu_request = 16  # images; one to a few seconds of work for a few cores

    def __init__(self, notices: Notices) -> None:
        self.notices, self.profiles = notices, dict[str, Profile]()
        self.answered, self.bytes_sent = Counter[str](), 0

    @property
    def has_gpu(self) -> bool:
        return all(profile.device == "cuda" for profile in self.profiles.values())

    @property
    def images_per_request(self) -> int:
        return LARGEST_REQUEST if self.has_gpu else self._cpu_request

    @property
    def size(self) -> int:
        """The number of copies, including those that are still loading."""
        return 1

    @abstractmethod
    async def serve(self, requests: Iterable[Call]) -> None:
        """Run all the requests, in any order. The first error cancels the rest."""

    async def ask(self, model: str, method: str, *arguments: Any) -> Any:
        """Call `method` on any one copy of a model, and return its result."""
        answers: asyncio.Queue[Any] = asyncio.Queue()
        await self.serve([Call(model, method, f"{method} {model}", lambda: arguments, answers.put)])
        return answers.get_nowait()

    def share(self, value: Any) -> Callable[[], Any]:
        """Return a function that gives a large value, and that is cheap to send with every request."""
        return lambda: value

    def count(self, method: str, label: str, inputs: int) -> None:  # noqa: B027 - overriding it is optional
        """Add embedded `images` or `texts` to the metrics of a dashboard."""


class Workplace(ABC):
    """Where a command's encoders and cells run."""

    def __init__(self, notices: Notices) -> None:
        self.notices = notices

    @abstractmethod
    def encoders(self, models: Sequence[Model]) -> AbstractAsyncContextManager[Encoders]:
        """Return a context in which some models are loaded side by side."""

    def room_for_weights(self) -> int:
        """Return how many bytes of weights' files may be loaded side by side."""
        return MOST_WEIGHTS_TOGETHER

    @abstractmethod
    def executor(
        self, reader: VectorReader, source: Source, units: Sequence[WorkUnit]
    ) -> AbstractAsyncContextManager[Executor]:
        """Return a context in which the vectors of some work units of one subject are ready for computing."""

    def hardware(self) -> dict[str, Any]:
        """Describe the machines that did the work, besides the driver's, for the run's record."""
        return {}
