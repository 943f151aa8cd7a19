"""The backend in this process. It serves small sweeps, and commands that never start Ray, such as `orch predict`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.execution.backend import GPU_REQUEST, Backend, Compute, Encoders, Images, Notices, Replica
from orchestrator.execution.computing import CellProcess, CellTask, Computed, SubjectVectors
from orchestrator.execution.networks import LoadedNetworks, Network
from orchestrator.execution.passes import Pass
from orchestrator.planning.plan import WorkUnit
from orchestrator.ray_options import CELL_SECONDS, ENCODER_SECONDS, RayOptions
from orchestrator.sources.base import Source
from tasks.hardware.cards import find_cards, usable_cores
from tasks.isolation import Isolated
from tasks.study.settings import Settings, is_zero_shot

if TYPE_CHECKING:
    from tasks.fitting.points import CellPoints

T = TypeVar("T")

MOST_IMAGES = 2000  # more repay Ray, which decodes in processes, uses every GPU, and survives a crash
_MOST_SECONDS = 45.0  # up to here, the 15 s of starting and stopping Ray would add a third or more
_ENCODER_LIMIT = ENCODER_SECONDS, "--encoder-timeout"
_MOST_THREADS = 4  # more would contend for Python's global interpreter lock
# Rough seconds on one core, from `benchmarks.cells` and `benchmarks.paper`: for a cell, for a plug-in's own code, for
# each image's vector, for each image-pair score, and for such a score if it compares the image with a prompt.
_CELL_SECONDS, _PLUGIN_SECONDS, _VECTOR_SECONDS, _SCORE_SECONDS, _PROMPT_SECONDS = 0.1, 1.0, 8e-5, 2e-9, 3.2e-8

Work = Mapping[Source, Sequence[WorkUnit]]
Queue = dict[Settings, list[tuple[CellTask, Future[Computed]]]]  # waiting cells, by the settings of their points
Kept = dict[int, "CellPoints"]  # the points of each thread's last cell


def is_small(work: Work, passes: Sequence[Pass], options: RayOptions) -> bool:
    """Return whether some cells and passes can do without Ray, and are too little work to repay starting it."""
    pooled = sum(len(m.pooled) * _scored_images(m.source) for each in passes for m in each.misses)
    if options.needs_ray() or pooled + sum(each.count_images() for each in passes) > MOST_IMAGES:
        return False
    limit = _MOST_SECONDS * _threads(work)
    totals = accumulate(_seconds(source, unit) for source, units in work.items() for unit in units)
    return all(total <= limit for total in totals)  # a large sweep is found out after a few of its cells


def _threads(work: Work) -> int:
    tasks = sum(unit.cell.trial_count for units in work.values() for unit in units)
    return max(min(usable_cores(), tasks, _MOST_THREADS), 1)


def _scored_images(source: Source) -> int:
    return len(source.dataset.labels.pairs) - len(source.dataset.labels.rows("train"))


def _seconds(source: Source, unit: WorkUnit) -> float:
    """Estimate a work unit's seconds on one core."""
    if not source.traits.has_vectors:  # given scores are measured in this process in any case
        return 0.0
    labels, scored = source.dataset.labels, _scored_images(source)
    vectors = (scored if is_zero_shot(unit.cell.settings) else len(labels.pairs)) * (1 + len(source.layers_of([unit])))
    worlds = [each.world for each in unit.evaluations if each.world and each.method_entry.visits_every_pair]
    scores = scored * sum(int(labels.candidates(world, "test").sum()) for world in worlds)
    seconds = _VECTOR_SECONDS * vectors + scores * (_PROMPT_SECONDS if unit.cell.prompts else _SCORE_SECONDS)
    return (seconds + (_PLUGIN_SECONDS if source.code_of(unit) else _CELL_SECONDS)) * unit.cell.trial_count


@contextmanager
def local_backend(work: Work, notices: Notices, *, use_gpu: bool) -> Iterator[Backend]:
    """Yield a backend whose cells run in a few threads that share this machine's cores."""
    from threadpoolctl import threadpool_limits

    from tasks.hardware.devices import keeping_threads

    backend = _LocalBackend(notices, _threads(work), use_gpu)
    with keeping_threads(), threadpool_limits(backend.cores_each, "blas"), closing(backend):
        yield backend


class _LocalBackend(Backend):
    """It has one pass's networks and one subject's vectors in memory at a time.

    A thread prefers a waiting cell that has the same points as its last one, and reuses those.
    """

    def __init__(self, notices: Notices, threads: int, use_gpu: bool) -> None:
        from tasks.hardware.devices import thread_pool

        super().__init__(notices)
        self.cores_each, self._use_gpu = max(usable_cores() // threads, 1), use_gpu
        self._pool, self._processes = thread_pool(threads, torch_threads=self.cores_each), asyncio.Semaphore(threads)
        self._one_pass, self._one_subject, self._lock = asyncio.Lock(), asyncio.Lock(), threading.Lock()

    @asynccontextmanager
    async def encoders(self, networks: Sequence[Network]) -> AsyncIterator[Encoders]:
        async with self._one_pass:
            is_apart = any(network.spec.runs_own_code for network in networks)
            with closing(LocalEncoders(networks, self.notices, is_apart=is_apart)) as encoders:
                await encoders.load(use_gpu=self._use_gpu)
                yield encoders

    @asynccontextmanager
    async def holding(self, read: Callable[[], SubjectVectors]) -> AsyncIterator[Compute]:
        async with self._one_subject:
            yield partial(self._compute, await asyncio.to_thread(read), {}, {})

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    async def _compute(self, vectors: SubjectVectors, queue: Queue, kept: Kept, task: CellTask, _: int) -> Computed:
        loop = asyncio.get_running_loop()
        if task.code:
            async with self._processes:
                with closing(CellProcess(task, self.cores_each, CELL_SECONDS)) as process:
                    arguments = vectors.embeddings, vectors.texts_of(task)
                    return await loop.run_in_executor(self._pool, process.compute, *arguments)
        outcome = Future[Computed]()
        with self._lock:
            queue.setdefault(task.settings.of_points(), []).append((task, outcome))
        loop.call_soon(self._pool.submit, self._compute_next, vectors, queue, kept)  # by then, its peers are waiting
        return await asyncio.wrap_future(outcome)

    def _compute_next(self, vectors: SubjectVectors, queue: Queue, kept: Kept) -> None:
        import torch

        from tasks.fitting.points import CellPoints

        with self._lock:
            points = kept.pop(threading.get_ident(), None)
            points = points if points and points.settings in queue else None
            key = points.settings if points else next(iter(queue))
            (task, outcome), *others = queue.pop(key)
            if others:  # they go to the back, so that another thread takes other points
                queue[key] = others
        if outcome.set_running_or_notify_cancel():
            try:
                points = points or CellPoints(key, vectors.embeddings, torch.device("cpu"))
                outcome.set_result(task.compute(points, vectors.texts_of(task), points.device))
                kept[threading.get_ident()] = points
            except Exception as error:
                outcome.set_exception(error)


class LocalEncoders(Encoders, Replica):
    """The one replica of some networks, in this process or, if it `is_apart`, in a process of its own."""

    def __init__(self, networks: Sequence[Network], notices: Notices, *, is_apart: bool = False) -> None:
        super().__init__(notices)
        self._networks, self._room, cores = networks, dict[object, asyncio.Semaphore](), usable_cores()
        self._loaded: LoadedNetworks | Isolated = LoadedNetworks(cores)
        if is_apart:
            self._loaded = Isolated(LoadedNetworks, [cores], threads=cores, limit=_ENCODER_LIMIT, echo=True)

    async def load(self, *, use_gpu: bool) -> None:
        """Load the networks, on a GPU if there is one to use."""
        import torch

        if problem := await self.call("claim_device", use_gpu and (torch.cuda.is_available() or bool(find_cards()))):
            self.notices.unused_gpu(f"the CPU does the work, as {problem}")
        for network in self._networks:
            self.profiles[network.name], concerns = await self.call("load", network)
            for concern in concerns:
                self.notices.about(network.name, concern)
        self.request_size = GPU_REQUEST if self.has_gpu else 8 * usable_cores()

    async def run(self, request: Callable[[Replica], Awaitable[T]]) -> T:
        # Two requests run at once, so that no core waits between them. Each command has an event loop of its own.
        async with self._room.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(2)):
            return await request(self)

    async def decode(self, network: str, images: Images, rows: Sequence[int]) -> list[Any]:
        return [await self.call("decode", network, await asyncio.to_thread(images.read, rows), images.rendering)]

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._loaded.call, method, *arguments)

    def close(self) -> None:
        self._loaded.close()
