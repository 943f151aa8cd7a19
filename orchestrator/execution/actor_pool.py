"""The pool of Ray actors that run one model. If an actor dies, it is replaced and its calls are made again."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.actor import EncoderActor, Loaded
from orchestrator.execution.crashes import ATTEMPTS, CRASHES, GaveUpError, TimeLimitError
from orchestrator.execution.device_slots import POLL_SECONDS, DeviceSlots
from orchestrator.execution.image_transfer import ImageSender, NotShared
from orchestrator.execution.weight_transfer import WeightSender
from orchestrator.runs.recorder import Failure
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Profile
from tasks.errors import InputError

_IN_FLIGHT = 3  # requests per actor: two that it works on, and one that is on its way
_BACKLOG = 12  # queued requests per actor above which it pays to load the model in another actor
_NODE_BACKLOG = 200  # queued requests per actor above which it pays to start another machine

_numbers = itertools.count(1)


class _FaultyNodeError(Exception):
    """An actor could not use its GPU, and should move to another machine that has one."""


@dataclass
class ActorCall:
    """A request to call one `method` of any actor in a pool.

    Attributes:
        method: The name of a method of `EncoderActor`.
        name: The call's label in Ray's dashboard.
        arguments: A function that builds the arguments. It is called only when an actor is nearly free.
        receive: A coroutine function that is given the call's result.
        images: A dataset's sender and some of its rows, if the method's first argument is those images' files.
        crashes: How many times an actor has died during this call.
    """

    method: str
    name: str
    arguments: Callable[[], tuple[Any, ...]]
    receive: Callable[[Any], Awaitable[None]]
    images: tuple[ImageSender, Sequence[int]] | None = None
    crashes: int = 0


@dataclass(eq=False)
class _Member:
    """An actor of a pool, with the asyncio task that is `loading` its model."""

    actor: Any
    loading: asyncio.Task[Loaded]


class ActorPool:
    """The actors that run one model. The pool starts with one, and grows while requests queue and devices are idle.

    Attributes:
        profile: The loaded model's curvature and kind of device.
        answered: How many requests each node has answered, by node id.
        bytes_sent: How many bytes of image files the driver has sent with those requests.
    """

    profile: Profile

    def __init__(self, slots: DeviceSlots, name: str, spec: EncoderSpec, weights: Weights, both_poolings: bool) -> None:
        self._slots, self._name, self._spec, self._sender = slots, name, spec, WeightSender.of(weights)
        self._both_poolings = both_poolings
        self._members: list[_Member] = []
        self._failed_loads = 0
        self._may_grow = True
        self.notices = slots.notices
        self._has_had_gpu = False
        self.answered: Counter[str] = Counter()
        self.bytes_sent = 0

    @classmethod
    @asynccontextmanager
    async def started(
        cls, slots: DeviceSlots, name: str, spec: EncoderSpec, weights: Weights, *, both_poolings: bool = False
    ) -> AsyncIterator["ActorPool"]:
        """Yield a pool whose model is loaded, and free its devices afterwards. See also `EncoderActor.load`."""
        actors = cls(slots, name, spec, weights, both_poolings)
        await slots.take_first()
        try:
            actors._start()
            actors.profile = await actors.ask("profile")
            yield actors
        finally:
            for _ in range(max(actors.size, 1)):
                slots.release()
            for member in list(actors._members):
                actors._kill(member)

    @property
    def has_gpu(self) -> bool:
        return self.profile.device == "cuda"

    @property
    def size(self) -> int:
        """The number of actors in the pool, including those that are still loading."""
        return len(self._members)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Call `method` on any one actor, and return its result."""
        answers: asyncio.Queue[Any] = asyncio.Queue()
        await self.serve([ActorCall(method, f"{method} {self._name}", lambda: arguments, answers.put)])
        return answers.get_nowait()

    async def serve(self, requests: Iterable[ActorCall]) -> None:
        """Run all the requests on the pool's actors, in any order. The first error cancels the rest.

        Raises:
            GaveUpError: If actors keep dying.
            TimeLimitError: If an actor hangs.
        """
        queue, calls = deque(requests), dict[asyncio.Task[None], _Member]()
        try:
            while queue or calls:
                backlog = len(queue) / self.size if self._may_grow else 0.0
                if backlog > _BACKLOG and self._slots.take_spare(worth_a_node=backlog > _NODE_BACKLOG):
                    self._start()
                if not (ready := [member for member in list(self._members) if self._is_ready(member)]):
                    self._slots.watch()
                for busy, member in itertools.product(range(_IN_FLIGHT), ready):
                    if queue and sum(other is member for other in calls.values()) <= busy:
                        calls[asyncio.create_task(self._call(member, queue.popleft(), queue))] = member
                awaited: list[asyncio.Task[Any]] = [*calls, *(m.loading for m in self._members if m not in ready)]
                await asyncio.wait(awaited, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for call in [call for call in calls if call.done()]:
                    del calls[call]
                    call.result()
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    async def _call(self, member: _Member, request: ActorCall, queue: deque[ActorCall]) -> None:
        """Run one request on an actor. If the actor crashes, replace it and put the request back in `queue`."""
        node = member.loading.result().node
        arguments = request.arguments()
        if request.images:
            sender, rows = request.images
            files = await asyncio.to_thread(sender.files_for, node, rows)
            self.bytes_sent += sum(len(file) for file in files if isinstance(file, bytes))
            arguments = files, *arguments
        try:
            answer = await self._answer(getattr(member.actor, request.method), request.name, *arguments)
        except TimeLimitError:
            self._replace(member)  # the model's other datasets get a fresh actor
            raise
        except CRASHES as error:
            request.crashes += 1
            if request.crashes >= ATTEMPTS:
                raise GaveUpError("its encoder") from error
            self._replace(member)
            # Other actors may have died too. Replace them first, or each would cost the request an attempt.
            await asyncio.gather(*(self._check(other) for other in self._members if other.loading.done()))
            queue.append(request)  # at the back, so that it is not in flight if the next crash comes soon
        else:
            if isinstance(answer, NotShared):
                sender.send_from_now_on(node, answer)
                queue.appendleft(request)
            else:
                self.answered[node] += 1
                await request.receive(answer)

    async def _check(self, member: _Member) -> None:
        """Replace an actor if it does not answer a trivial call."""
        try:
            await self._answer(member.actor.sees_files, f"check {self._name}")
        except (*CRASHES, TimeLimitError):
            self._replace(member)

    async def _answer(self, method: Any, name: str, *arguments: Any) -> Any:
        """Call a method of a running actor, and return its result. `name` labels the call in Ray's dashboard.

        Raises:
            TimeLimitError: If the call takes longer than `--encoder-timeout`.
        """
        seconds = self._slots.resources.options.encoder_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                return await method.options(name=name).remote(*arguments)
        except TimeoutError:
            if not limit.expired():  # the model's own code raised it
                raise
            raise TimeLimitError(seconds) from None

    def _is_ready(self, member: _Member) -> bool:
        """Return whether an actor has loaded its model. If loading failed, replace the actor, drop it or raise."""
        if not member.loading.done():
            return False
        try:
            member.loading.result()
        except _FaultyNodeError:
            self._replace(member)
            return False
        except CRASHES as error:
            self._failed_loads += 1
            if self._failed_loads >= ATTEMPTS * self.size:
                raise GaveUpError("its encoder, while loading,") from error
            self._replace(member)
            return False
        except Exception as error:
            if not any(other.loading.done() and not other.loading.exception() for other in self._members):
                raise
            self.notices.about(self._name, f"goes on without a further encoder: {Failure.of(error).error}")
            self._kill(member)
            self._slots.release()
            self._may_grow = False
            return False
        return True

    def _replace(self, member: _Member) -> None:
        if member in self._members:
            self._kill(member)
            self._start()

    def _kill(self, member: _Member) -> None:
        self._members.remove(member)
        member.loading.cancel()
        ray.kill(member.actor)

    def _start(self) -> None:
        # Ray's own restarts are off: a restarted actor would need its files again, and might die of the same request.
        options = self._slots.resources.actor_options()
        actor_class: Any = ray.remote(max_restarts=0, **options)(EncoderActor)
        actor = actor_class.options(name=f"encoder {self._name} #{next(_numbers)}").remote(
            self._name, self._spec, self._sender
        )
        self._members.append(_Member(actor, asyncio.create_task(self._load(actor))))

    async def _load(self, actor: Any) -> Loaded:
        """Send the model's files to an actor's node if it lacks them, load the model, and check the actor's GPU."""
        shared = await actor.sees_files.options(name=f"start {self._name}").remote()
        if not shared and not await actor.has_copy.remote(await asyncio.to_thread(self._sender.digests)):
            chunks = self._sender.chunks()
            while piece := await asyncio.to_thread(next, chunks, None):
                await actor.receive.options(name=f"ship {self._name}").remote(*piece)
        loaded: Loaded = await self._answer(actor.load, f"load {self._name}", self._both_poolings)
        self._failed_loads = 0
        for concern in loaded.concerns:
            self.notices.about(self._name, concern)
        if loaded.problem:
            resources = self._slots.resources
            resources.faulty.add(loaded.node)
            if resources.usable_gpus:
                self.notices.unused_gpu(f"{self._name} moves to another machine, as {loaded.problem}")
                raise _FaultyNodeError
            if self._has_had_gpu:  # a CPU would hold up requests that were sized for a GPU
                raise InputError(loaded.problem)
            self.notices.unused_gpu(f"{self._name} runs on a CPU, as {loaded.problem}")
        else:
            self._has_had_gpu = True
        return loaded
