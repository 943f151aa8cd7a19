"""The actors of one model, and how models share the devices."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.resources import Resources
from orchestrator.execution.workers import EncoderActor
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Profile

_IN_FLIGHT = 3  # requests for each actor: one being read, one waiting, one being computed
_BACKLOG = 12  # requests for each actor, beyond which loading the model once more pays
_RESTARTS = 3
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    """One call of an actor's `method`. Its arguments are made, in a thread, only when an actor is nearly free."""

    method: str
    name: str
    arguments: Callable[[], tuple[Any, ...]]
    receive: Callable[[Any], Awaitable[None]]


class Slots:
    """The places where an encoder can run. A model that has none comes before one that wants another."""

    def __init__(self, resources: Callable[[], Resources]) -> None:
        self.resources = resources
        self._taken = 0
        self._queue = asyncio.Lock()

    async def take_first(self) -> None:
        """Wait for a slot, in turn."""
        async with self._queue:
            while self._taken >= self.resources().actor_slots:
                await asyncio.sleep(_POLL_SECONDS)
            self._taken += 1

    def take_spare(self) -> bool:
        """Take a slot if no model is waiting for it."""
        spare = not self._queue.locked() and self._taken < self.resources().actor_slots
        self._taken += spare
        return spare

    def release(self) -> None:
        """Give a slot back."""
        self._taken -= 1


class Crew:
    """One actor, and more while there is a backlog and devices are idle."""

    profile: Profile

    def __init__(self, slots: Slots, name: str, spec: EncoderSpec, weights: Weights) -> None:
        self._slots, self._name, self._spec, self._weights = slots, name, spec, weights
        self._actors: list[Any] = []

    @classmethod
    @asynccontextmanager
    async def hired(cls, slots: Slots, name: str, spec: EncoderSpec, weights: Weights) -> AsyncIterator["Crew"]:
        """A crew whose model is loaded. Its devices are free again afterwards."""
        crew = cls(slots, name, spec, weights)
        await slots.take_first()
        try:
            crew.profile = await crew._load(crew._start())
            yield crew
        finally:
            for actor in crew._actors:
                ray.kill(actor)
                slots.release()

    @property
    def has_gpu(self) -> bool:
        return self.profile.device == "cuda"

    @property
    def size(self) -> int:
        """How many actors it has now."""
        return len(self._actors)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """One actor's answer."""
        return await getattr(self._actors[0], method).options(name=f"{method} {self._name}").remote(*arguments)

    async def serve(self, requests: Iterable[Request]) -> None:
        """Answer all requests, in any order. The first error ends them all."""
        queue = deque(requests)
        unanswered = len(queue)

        async def answer(actor: Any) -> None:
            nonlocal unanswered
            await self._load(actor)
            while queue:
                request = queue.popleft()
                arguments = await asyncio.to_thread(request.arguments)
                await request.receive(
                    await getattr(actor, request.method).options(name=request.name).remote(*arguments)
                )
                unanswered -= 1

        def employ(actor: Any) -> set[asyncio.Task[None]]:
            return {asyncio.create_task(answer(actor)) for _ in range(_IN_FLIGHT)}

        workers = {worker for actor in self._actors for worker in employ(actor)}
        try:
            while unanswered:
                if len(queue) > _BACKLOG * len(self._actors) and self._slots.take_spare():
                    workers |= employ(self._start())
                done, _ = await asyncio.wait(workers, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for worker in done:
                    worker.result()
                workers -= done
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    def _start(self) -> Any:
        resources = self._slots.resources()
        # A finite number of task retries can run out before Ray has noticed that a node is dead.
        actor_class = ray.remote(max_restarts=_RESTARTS, max_task_retries=-1, **resources.actor_options())(EncoderActor)
        self._actors.append(actor_class.remote(self._name, self._spec, self._weights, resources.actor_threads))
        return self._actors[-1]

    async def _load(self, actor: Any) -> Profile:
        return await actor.profile.options(name=f"load {self._name}").remote()
