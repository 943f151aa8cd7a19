"""The Ray actors that run a pass. If one dies, it is replaced and its requests are made again."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import ray
from ray.util.metrics import Counter
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator import events
from orchestrator.execution.backend import GPU_REQUEST, Encoders, Images, Notices, Replica, task_group
from orchestrator.execution.networks import Network
from orchestrator.execution.resources import ATTEMPTS, CRASHES, GaveUpError, Node, Resources
from orchestrator.execution.workers import EncoderActor, decode_files, file_stamps
from orchestrator.ray_options import POLL_SECONDS
from tasks.encoders.interface import Profile, same_fingerprint
from tasks.errors import InputError, LimitError, WeightsError, describe_error

T = TypeVar("T")

_CPU_REQUEST, _DECODED_TOGETHER = 16, 64  # images
_WINDOW = {False: 3, True: 8}  # requests in flight for each actor, by whether it has a GPU
_BACKLOG = 12  # waiting requests per actor above which it pays to load the networks in another actor
_NODE_BACKLOG = 400  # waiting requests per actor above which it pays to start another machine
_REMINDER_SECONDS = 60.0
_CHUNK_BYTES = 32 << 20
_numbers = itertools.count(1)
_decode_files: Any = ray.remote(num_cpus=1, num_returns=2, max_retries=ATTEMPTS - 1)(decode_files)


class Actors:
    """The encoder actors of a command. Ray starts each when a device is free: one GPU, or a few CPU cores.

    Attributes:
        started: For each actor that has been asked for and not killed, whether Ray has started it.
        unshared: The nodes that cannot read a dataset's images themselves, each with that dataset's name.
    """

    def __init__(self, resources: Resources, notices: Notices) -> None:
        self.resources, self.notices = resources, notices
        self.started, self.unshared = dict[Any, bool](), set[tuple[str, str]]()
        self._early: tuple[Any, Any] | None = None
        self._no_gpu_since, self._reminders = time.monotonic(), 0

    @property
    def has_free_device(self) -> bool:
        return len(self.started) < self.resources.actor_slots

    def start_early(self, module: str) -> None:
        """Start the first actor before its pass is planned, so that it imports its libraries meanwhile."""
        self._early = self._early or self.start(module)

    def start(self, module: str) -> tuple[Any, Any]:
        """Ask for an actor. Return it, and the reference to the result of its `start`."""
        if early := self._early:
            self._early = None
            return early
        # Ray's own restarts are off: a restarted actor would need its files again, and might die of the same request.
        actor_class: Any = ray.remote(max_restarts=0, **self.resources.actor_options())(EncoderActor)
        actor = actor_class.options(name=f"encoder {ray.get_runtime_context().get_job_id()}-{next(_numbers)}").remote()
        self.started[actor] = False
        return actor, actor.start.remote(module)

    def kill(self, actor: Any) -> None:
        del self.started[actor]
        ray.kill(actor)

    def kill_unused(self) -> None:
        """Kill an actor that was started early, and that no pass has taken."""
        if self._early:
            self.kill(self.start("")[0])

    def watch_gpus(self) -> None:
        """Remind the user now and then if the cluster has no GPU, and raise an `InputError` after `--gpu-wait`."""
        if not self.resources.wants_gpus or self.resources.gpus:
            self._no_gpu_since, self._reminders = time.monotonic(), 0
            return
        waited, limit = time.monotonic() - self._no_gpu_since, self.resources.options.gpu_wait_seconds
        if waited > limit:
            raise InputError(
                f"the cluster has had no GPU for {limit:g} s. Add a GPU node, raise --gpu-wait, or pass --cpu."
            )
        if waited >= self._reminders * _REMINDER_SECONDS:
            self._reminders += 1
            events.note(
                f"Waiting for a GPU node, for up to {limit - waited:,.0f} s. To use CPUs, pass --cpu. "
                "If there should be one, `orch doctor SWEEP` says what is wrong"
            )


class ActorPool(Encoders):
    """Actors that each hold the same networks. There is one at first, and more if requests wait while devices idle."""

    def __init__(self, actors: Actors, networks: Sequence[Network]) -> None:
        super().__init__(actors.notices)
        self.actors, self._networks = actors, networks
        self._label = ", ".join(network.name for network in networks)
        self._room = asyncio.Queue["_ActorReplica"]()  # a replica is here once for each further request that it takes
        self._is_loaded, self._replicas, self._waiting = asyncio.Event(), 0, 0
        self._counters = {
            kind: Counter(f"orch_{kind}", f"Embedded {kind}", ("source",)) for kind in ("images", "texts")
        }

    @asynccontextmanager
    async def started(self) -> AsyncIterator[Self]:
        """Yield the pool once its networks are loaded, and free its devices afterwards."""
        async with task_group() as group:
            supervisor = group.create_task(self._supervise())
            await self._is_loaded.wait()
            self.request_size = GPU_REQUEST if self.has_gpu else _CPU_REQUEST
            yield self
            supervisor.cancel()

    async def run(self, request: Callable[[Replica], Awaitable[T]]) -> T:
        for attempt in itertools.count(1):
            self._waiting += 1
            try:
                while (replica := await self._room.get()).is_lost.is_set():
                    continue
            finally:
                self._waiting -= 1
            try:
                answer = await request(replica)
                self.answered[replica.node.id] += 1
                return answer
            except CRASHES as error:
                replica.is_lost.set()
                if attempt >= ATTEMPTS + self._replicas - 1:  # the others may have died with it, on one node
                    raise GaveUpError("its encoder") from error
            finally:
                self._room.put_nowait(replica)
        raise AssertionError

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def count(self, kind: str, label: str, inputs: int) -> None:
        self._counters[kind].inc(inputs, {"source": label})

    async def _supervise(self) -> None:
        """Keep the first replica, and add others while that pays and no other pass waits for a device."""
        actors, is_cluster = self.actors, self.actors.resources.options.address is not None
        async with task_group() as group:
            keepers = [group.create_task(self._keep_replica())]
            while True:
                await asyncio.sleep(POLL_SECONDS)
                actors.watch_gpus()
                backlog = self._waiting / len(keepers)
                has_room = actors.has_free_device or (is_cluster and backlog > _NODE_BACKLOG)
                may_grow = all(actors.started.values()) and not any(keeper.done() for keeper in keepers)
                if backlog > _BACKLOG and has_room and may_grow:
                    keepers.append(group.create_task(self._keep_replica()))

    async def _keep_replica(self) -> None:
        """Start an actor, load the networks and let it take requests. Start another whenever it is lost."""
        failed_loads = 0
        while True:
            actor, starting = self.actors.start(self._networks[0].spec.module)
            try:
                if replica := await self._load(actor, *await starting):
                    failed_loads, self._replicas = 0, self._replicas + 1
                    for _ in range(_WINDOW[self.has_gpu]):
                        self._room.put_nowait(replica)
                    self._is_loaded.set()
                    await replica.is_lost.wait()
                    self._replicas -= 1
            except Exception as error:
                failed_loads += 1
                if isinstance(error, CRASHES) and failed_loads < ATTEMPTS:
                    continue
                if self._replicas:  # the others go on
                    return self.notices.about(self._label, f"gets no further encoder: {describe_error(error)}")
                if isinstance(error, CRASHES):
                    raise GaveUpError("its encoder, while loading,") from error
                raise
            finally:
                self.actors.kill(actor)

    async def _load(self, actor: Any, node: Node, problem: str | None) -> "_ActorReplica | None":
        """Load the networks in a started actor. Return None if it cannot use its GPU, and another machine may."""
        self.actors.started[actor], resources = True, self.actors.resources
        if problem:
            resources.faulty.add(node.id)
            if resources.usable_gpus:
                self.notices.unused_gpu(f"{self._label} moves to another machine, as {problem}")
                return None
            if self.profiles and self.has_gpu:  # a CPU would hold up requests that were sized for a GPU
                raise InputError(problem)
            self.notices.unused_gpu(f"{self._label} runs on a CPU, as {problem}")
        replica = _ActorReplica(self, actor, node)
        for network in self._networks:
            profile, concerns = await replica.load(network)
            first = self.profiles.setdefault(network.name, profile)
            if not same_fingerprint(first.fingerprints[None], profile.fingerprints[None]):
                raise WeightsError(f"it gives other vectors on {node.address} than where it was first loaded.")
            for concern in concerns:
                self.notices.about(network.name, concern)
        return replica


class _ActorReplica(Replica):
    """A loaded actor on a `node`. Setting `is_lost` has it replaced."""

    def __init__(self, pool: ActorPool, actor: Any, node: Node) -> None:
        self._pool, self._actor, self.node, self.is_lost = pool, actor, node, asyncio.Event()

    async def load(self, network: Network) -> tuple[Profile, list[str]]:
        """Load a network, after sending its node any files that it lacks."""
        weights, lacking = await self._actor.find_files.remote(network.weights, file_stamps(network.weights))
        receive = self._actor.receive.options(name=f"ship {network.name}")
        for name in lacking:
            with network.weights.files[name].open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                    await receive.remote(weights.files[name], chunk)
            await receive.remote(weights.files[name], b"")
        loading = self._actor.call.options(name=f"load {network.name}")
        return await self.answer(loading.remote("load", network._replace(weights=weights)))

    async def decode(self, network: str, images: Images, rows: Sequence[int]) -> list[Any]:
        pool, recipe, rendering = self._pool, self._pool.profiles[network].recipe, images.rendering

        async def decode_chunk(chunk: Sequence[int]) -> Any:
            if (self.node.id, images.name) in pool.actors.unshared:
                files: Sequence[Any] = await asyncio.to_thread(images.read, chunk)
                pool.bytes_sent += sum(map(len, filter(None, files)))
            else:
                files = list(map(images.locate, chunk))
            if recipe and pool.has_gpu and self.node.cpus:
                here = NodeAffinitySchedulingStrategy(self.node.id, soft=False)
                task = _decode_files.options(name=f"decode {images.name}", scheduling_strategy=here)
                pixels, answer = task.remote(recipe, rendering, files)
                missing = await answer  # the pixels stay on that node
            else:  # a CPU has nothing to overlap, and a model's own transform is only in its process
                pixels, answer = self._actor.decode.options(num_returns=2).remote(network, rendering, files)
                missing = await self.answer(answer)
            if missing is None:
                return pixels
            if all(name != images.name for _, name in pool.actors.unshared):
                events.note(f"Sending the images of {images.name} to the nodes that do not share {missing}")
            pool.actors.unshared.add((self.node.id, images.name))
            return await decode_chunk(chunk)

        chunks = (rows[start : start + _DECODED_TOGETHER] for start in range(0, len(rows), _DECODED_TOGETHER))
        return await asyncio.gather(*map(decode_chunk, chunks))

    async def call(self, method: str, *arguments: Any) -> Any:
        name = f"{method.replace('_', ' ')} {arguments[0]}" if isinstance(arguments[0], str) else method
        return await self.answer(self._actor.call.options(name=name).remote(method, *arguments))

    async def answer(self, reference: Any) -> Any:
        """Return the result of a call of the actor, or raise a `LimitError` after `--encoder-timeout`."""
        seconds = self._pool.actors.resources.options.encoder_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                return await reference
        except TimeoutError:
            if not limit.expired():  # the model's own code raised it
                raise
            self.is_lost.set()
            raise LimitError(
                f"its encoder gave no answer for {seconds:g} s, and was ended. What it had embedded is kept. If "
                "loading the model or one batch needs longer, raise --encoder-timeout."
            ) from None
