"""The pool of Ray actors that run some models. If an actor dies, it is replaced and its calls are made again."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import ray
from ray.util.metrics import Counter

from orchestrator.execution.actor import EncoderActor, Loaded, fetch
from orchestrator.execution.cells import ATTEMPTS, GaveUpError
from orchestrator.execution.device_slots import DeviceSlots
from orchestrator.execution.image_transfer import NotShared
from orchestrator.execution.loaded_model import Model
from orchestrator.execution.weight_transfer import WeightSender
from orchestrator.execution.workers import CRASHES
from orchestrator.execution.workplace import Call, Encoders
from orchestrator.ray_options import POLL_SECONDS
from orchestrator.runs.recorder import Failure
from tasks.errors import InputError, LimitError

_IN_FLIGHT = 3  # requests per actor: two that it works on, and one that is on its way
_BACKLOG = 12  # queued requests per actor above which it pays to load the model in another actor
_NODE_BACKLOG = 200  # queued requests per actor above which it pays to start another machine

_numbers = itertools.count(1)


class _FaultyNodeError(Exception):
    """An actor could not use its GPU, and should move to another machine that has one."""


class TimeLimitError(LimitError):
    """An encoder did not answer within its time limit."""


@dataclass(eq=False)
class _Member:
    """An actor of a pool, with the asyncio task that is `loading` its model."""

    actor: Any
    loading: asyncio.Task[Loaded]


class ActorPool(Encoders):
    """Actors that each hold the same models. There is one at first, and more if requests queue while devices idle."""

    def __init__(self, slots: DeviceSlots, models: Sequence[Model]) -> None:
        super().__init__(slots.notices)
        self._slots, self._models = slots, [(model, WeightSender.of(model.weights)) for model in models]
        self._label = ", ".join(model.name for model in models)
        self._members: list[_Member] = []
        self._failed_loads, self._may_grow, self._has_had_gpu = 0, True, False
        self._counters = {
            kind: Counter(f"orch_{kind}", f"Embedded {kind}", ("source",)) for kind in ("images", "texts")
        }

    @asynccontextmanager
    async def started(self) -> AsyncIterator[Self]:
        """Yield the pool once its models are loaded, and free its devices afterwards."""
        await self._slots.take_first()
        try:
            self._start()
            for model, _ in self._models:
                self.profiles[model.name] = await self.ask(model.name, "profile")
            yield self
        finally:
            for _ in range(max(self.size, 1)):
                self._slots.release()
            for member in list(self._members):
                self._kill(member)

    @property
    def size(self) -> int:
        return len(self._members)

    def share(self, value: Any) -> Callable[[], Any]:
        return partial(fetch, ray.put(value))

    def count(self, method: str, label: str, inputs: int) -> None:
        self._counters[method].inc(inputs, {"source": label})

    async def serve(self, requests: Iterable[Call]) -> None:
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

    async def _call(self, member: _Member, request: Call, queue: deque[Call]) -> None:
        """Run one request on an actor. If the actor crashes, replace it and put the request back in `queue`."""
        node = member.loading.result().node
        files, arguments = None, request.arguments()
        if request.images:
            sender, rows = request.images
            files = await asyncio.to_thread(sender.files_for, node, rows)
            self.bytes_sent += sum(len(file) for file in files if isinstance(file, bytes))
        try:
            answer = await self._answer(
                member.actor.answer, request.name, request.model, request.method, files, *arguments
            )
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
            await self._answer(member.actor.is_alive, f"check {self._label}")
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
            raise TimeLimitError(
                f"its encoder gave no answer for {seconds:g} s, and was ended. What it had embedded is kept. If "
                "loading the model or one batch needs longer, raise --encoder-timeout."
            ) from None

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
            self.notices.about(self._label, f"goes on without a further encoder: {Failure.of(error).error}")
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
        actor = actor_class.options(name=f"encoder {self._label} #{next(_numbers)}").remote(self._label)
        self._members.append(_Member(actor, asyncio.create_task(self._load(actor))))

    async def _load(self, actor: Any) -> Loaded:
        """Load every model in an actor."""
        for model, sender in self._models:
            loaded = await self._load_one(actor, model, sender)
        self._failed_loads = 0
        return loaded

    async def _load_one(self, actor: Any, model: Model, sender: WeightSender) -> Loaded:
        """Send a model's files to an actor's node if it lacks them, load the model, and check the actor's GPU."""
        shared = await actor.sees_files.options(name=f"start {model.name}").remote(sender)
        if not shared and not await actor.has_copy.remote(await asyncio.to_thread(sender.digests)):
            chunks = sender.chunks()
            while piece := await asyncio.to_thread(next, chunks, None):
                await actor.receive.options(name=f"ship {model.name}").remote(*piece)
        loaded: Loaded = await self._answer(actor.load, f"load {model.name}", model)
        for concern in loaded.concerns:
            self.notices.about(model.name, concern)
        if loaded.problem:
            resources = self._slots.resources
            resources.faulty.add(loaded.node)
            if resources.usable_gpus:
                self.notices.unused_gpu(f"{self._label} moves to another machine, as {loaded.problem}")
                raise _FaultyNodeError
            if self._has_had_gpu:  # a CPU would hold up requests that were sized for a GPU
                raise InputError(loaded.problem)
            self.notices.unused_gpu(f"{model.name} runs on a CPU, as {loaded.problem}")
        else:
            self._has_had_gpu = True
        return loaded
