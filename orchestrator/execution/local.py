"""The backend in this process. It serves small sweeps, and commands that never start Ray, such as `orch predict`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.execution.backend import GPU_REQUEST, Backend, Compute, Encoders, ImageFiles, Notices, Replica
from orchestrator.execution.computing import CellTask, Computed, Servers, SubjectVectors, compute_cell
from orchestrator.execution.networks import LoadedNetworks, Network
from orchestrator.execution.passes import Pass
from orchestrator.planning.plan import WorkUnit
from orchestrator.ray_options import CELL_SECONDS, RayOptions
from orchestrator.sources.base import Source
from tasks.embeddings import Embeddings, Texts
from tasks.hardware.cards import find_cards, usable_cores
from tasks.images.decoding import Rendering
from tasks.study.settings import Settings, is_zero_shot

if TYPE_CHECKING:
    import torch

    from tasks.fitting.points import CellPoints

T = TypeVar("T")

MOST_IMAGES = 2000  # more repay Ray, which decodes in processes, uses every GPU, and survives a crash
_MOST_SECONDS = 45.0  # up to here, the 15 s of starting and stopping Ray would add a third or more
_MOST_THREADS = 4  # more would contend for Python's global interpreter lock
# Rough seconds on one core, from `benchmarks.cells` and `benchmarks.paper`: for a cell, for a plug-in's own code, for
# each image's vector, for each image-pair score, and for such a score if it compares the image with a prompt.
_CELL_SECONDS, _PLUGIN_SECONDS, _VECTOR_SECONDS, _SCORE_SECONDS, _PROMPT_SECONDS = 0.1, 1.0, 8e-5, 2e-9, 3.2e-8

Apart = Callable[[CellTask, Embeddings, Texts], Computed]  # computes a cell in a process of its own
Work = Mapping[Source, Sequence[WorkUnit]]


def is_small(work: Work, passes: Sequence[Pass], options: RayOptions) -> bool:
    """Return whether some cells and passes can do without Ray, and are too little work to repay starting it.

    An encoder of the user's needs Ray, as only a process keeps it apart and can be ended.
    """
    if options.needs_ray() or any(network.spec.runs_own_code for each in passes for network in each.networks):
        return False
    pooled = sum(len(m.pooled) * _scored_images(m.source) for each in passes for m in each.misses)
    if pooled + sum(each.count_images() for each in passes) > MOST_IMAGES:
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
    threads, plugins = _threads(work), sum(bool(source.code_of(unit)) for source in work for unit in work[source])
    with closing(Servers(min(plugins, threads - 1))) as servers:
        from threadpoolctl import threadpool_limits

        from tasks.hardware.devices import keeping_threads, thread_pool

        cores_each = max(usable_cores() // threads, 1)
        with keeping_threads(), threadpool_limits(cores_each, "blas"):
            pool = thread_pool(threads, torch_threads=cores_each)
            try:
                apart = partial(servers.compute, threads=cores_each, seconds=CELL_SECONDS)
                yield _LocalBackend(pool, apart, notices, use_gpu)
            finally:
                servers.close()
                pool.shutdown(cancel_futures=True)


class _LocalBackend(Backend):
    """It has one pass's networks and one subject's vectors in memory at a time."""

    def __init__(self, pool: ThreadPoolExecutor, apart: Apart, notices: Notices, use_gpu: bool) -> None:
        super().__init__(notices)
        self._apart = apart
        self._pool, self._use_gpu, self._one_pass, self._one_subject = pool, use_gpu, asyncio.Lock(), asyncio.Lock()

    @asynccontextmanager
    async def encoders(self, networks: Sequence[Network]) -> AsyncIterator[Encoders]:
        async with self._one_pass:
            encoders = await asyncio.to_thread(LocalEncoders, networks, self.notices, use_gpu=self._use_gpu)
            with closing(encoders):
                yield encoders

    @asynccontextmanager
    async def holding(self, read: Callable[[], SubjectVectors]) -> AsyncIterator[Compute]:
        async with self._one_subject:
            yield _CellQueue(await asyncio.to_thread(read), self._pool, self._apart).compute


class _CellQueue:
    """One subject's waiting cells. A thread prefers one that has the same points as its last, and reuses those."""

    def __init__(self, vectors: SubjectVectors, pool: ThreadPoolExecutor, apart: Apart) -> None:
        self._vectors, self._pool, self._apart, self._lock = vectors, pool, apart, threading.Lock()
        self._waiting: dict[Settings, list[tuple[CellTask, Future[Computed]]]] = {}
        self._last_points: dict[int, CellPoints] = {}  # by thread

    async def compute(self, task: CellTask, waiting: int) -> Computed:
        if task.code:
            outcome = self._pool.submit(self._apart, task, self._vectors.embeddings, self._vectors.texts_of(task))
            return await asyncio.wrap_future(outcome)
        outcome = Future[Computed]()
        with self._lock:
            self._waiting.setdefault(task.settings.of_points(), []).append((task, outcome))
        asyncio.get_running_loop().call_soon(self._pool.submit, self._compute_next)  # by then, its peers are waiting
        return await asyncio.wrap_future(outcome)

    def _compute_next(self) -> None:
        import torch

        from tasks.fitting.points import CellPoints

        with self._lock:
            points = self._last_points.pop(threading.get_ident(), None)
            points = points if points and points.settings in self._waiting else None
            key = points.settings if points else next(iter(self._waiting))
            (task, outcome), *others = self._waiting.pop(key)
            if others:  # they go to the back, so that another thread takes other points
                self._waiting[key] = others
        if outcome.set_running_or_notify_cancel():
            try:
                points = points or CellPoints(key, self._vectors.embeddings, torch.device("cpu"))
                outcome.set_result(compute_cell(task, points, self._vectors.texts_of(task), points.device))
                self._last_points[threading.get_ident()] = points
            except Exception as error:
                outcome.set_exception(error)


class LocalEncoders(Encoders, Replica):
    """The one replica of some networks, which the constructor loads into this process, on a GPU if there is one."""

    def __init__(self, networks: Sequence[Network], notices: Notices, *, use_gpu: bool = True) -> None:
        import torch

        super().__init__(notices)
        self._loaded = LoadedNetworks(self._device() if use_gpu else torch.device("cpu"), usable_cores())
        for network in networks:
            self.profiles[network.name], concerns = self._loaded.load(network)
            for concern in concerns:
                notices.about(network.name, concern)
        self.request_size = GPU_REQUEST if self.has_gpu else 8 * usable_cores()
        self._room: dict[object, asyncio.Semaphore] = {}

    async def run(self, request: Callable[[Replica], Awaitable[T]]) -> T:
        # Two requests run at once, so that no core waits between them. Each command has an event loop of its own.
        async with self._room.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(2)):
            return await request(self)

    async def decode(self, network: str, images: ImageFiles, rows: Sequence[int], rendering: Rendering) -> list[Any]:
        return [await self.call("decode", network, await asyncio.to_thread(images.read, rows), rendering)]

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(getattr(self._loaded, method), *arguments)

    def close(self) -> None:
        self._loaded.close()

    def _device(self) -> "torch.device":
        import torch

        from tasks.hardware.devices import gpu_problem

        if not torch.cuda.is_available() and not find_cards():
            return torch.device("cpu")
        if problem := gpu_problem():
            self.notices.unused_gpu(f"the CPU does the work, as torch cannot use the GPU: {problem}")
        return torch.device("cpu" if problem else "cuda")
