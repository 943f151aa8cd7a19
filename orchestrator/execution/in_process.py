"""The workplace in this process. It serves small sweeps, and commands that never start Ray, such as `orch predict`."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from orchestrator.execution.cells import Executor, Fit
from orchestrator.execution.computing import Computed, compute_cells
from orchestrator.execution.loaded_model import LoadedModel, Model
from orchestrator.execution.notices import Notices
from orchestrator.execution.reading import SubjectVectors, VectorReader
from orchestrator.execution.workplace import Call, Encoders, Workplace
from orchestrator.planning.cost import RAY_START_SECONDS, cell_seconds, pair_scores
from orchestrator.planning.plan import WorkUnit
from orchestrator.planning.sharing import groups_sharing_points
from orchestrator.ray_options import CELL_SECONDS, RayOptions
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource
from tasks.hardware.cards import find_cards
from tasks.hardware.cores import usable_cores
from tasks.memory import collector_paused

if TYPE_CHECKING:
    import torch

_MOST_THREADS = 4  # more would contend for Python's global interpreter lock
_USUAL_WIDTH = 768  # the vectors have not been read yet
_PRODUCT_SECONDS = 3e-8  # for comparing one image with one prompt

Work = Mapping[Source, Sequence[WorkUnit]]


def is_small(work: Work, options: RayOptions, *, needs_encoders: bool) -> bool:
    """Return whether some work can do without Ray, and is so short that starting Ray would add a third or more.

    Encoders, plug-ins and a time limit of the user's need Ray, as only a process can be ended. Unless `needs_encoders`
    says so, the cache shows whether they are needed.
    """
    if needs_encoders or options.address or options.always or options.keep_alive:
        return False
    if options.cell_seconds != CELL_SECONDS or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return False
    limit = 3 * RAY_START_SECONDS * _threads(work)
    totals = accumulate(_seconds(source, unit) for source, units in work.items() for unit in units)
    if any(total > limit for total in totals):  # a large sweep is found out after a few of its cells
        return False
    return not any(
        any(map(source.code_of, units)) or (isinstance(source, EncodedSource) and source.shortfall(units, force=False))
        for source, units in work.items()
    )


def _threads(work: Work) -> int:
    return min(usable_cores(), sum(map(len, work.values())), _MOST_THREADS)


def _seconds(source: Source, unit: WorkUnit) -> float:
    """Estimate a work unit's seconds on one core."""
    if not source.traits.has_vectors:  # given scores are measured in this process in any case
        return 0.0
    labels = source.dataset.labels
    seconds = cell_seconds(unit, labels, _USUAL_WIDTH * (1 + len(source.layers_of([unit]))))
    seconds += _PRODUCT_SECONDS * sum(pair_scores(unit, labels)) if unit.cell.prompts else 0
    return seconds * len(unit.cell.candidates)


@contextmanager
def in_process(work: Work, notices: Notices) -> Iterator[Workplace]:
    """Yield a workplace with a few threads that share this machine's cores."""
    with collector_paused():
        from threadpoolctl import threadpool_limits

        from tasks.encoders.running.threads import keeping_threads, thread_pool

    threads = _threads(work)
    cores_each = max(usable_cores() // threads, 1)
    with keeping_threads(), threadpool_limits(cores_each, "blas"):
        pool = thread_pool(threads, torch_threads=cores_each)
        try:
            yield _InProcess(pool, threads, notices)
        finally:
            pool.shutdown(cancel_futures=True)


class _InProcess(Workplace):
    def __init__(self, pool: ThreadPoolExecutor, threads: int, notices: Notices) -> None:
        super().__init__(notices)
        self._pool, self._threads, self._one_subject = pool, threads, asyncio.Lock()

    @asynccontextmanager
    async def encoders(self, models: Sequence[Model]) -> AsyncIterator[Encoders]:
        yield LocalEncoder(models, self.notices)

    @asynccontextmanager
    async def executor(
        self, reader: VectorReader, source: Source, units: Sequence[WorkUnit]
    ) -> AsyncIterator[Executor]:
        async with self._one_subject:  # so that only its vectors are in memory
            yield _Threads(source, await asyncio.to_thread(reader.read, source, units), self._pool, self._threads)


class _Threads(Executor):
    def __init__(self, source: Source, vectors: SubjectVectors, pool: ThreadPoolExecutor, threads: int) -> None:
        self._source, self._vectors, self._pool, self._threads = source, vectors, pool, threads
        self._turns = asyncio.Semaphore(threads)  # a group that has begun holds its points in memory

    def groups(self, units: Sequence[WorkUnit]) -> list[list[WorkUnit]]:
        return groups_sharing_points(units, cells_per_core=len(units) // self._threads)

    async def compute(self, fits: Sequence[Fit]) -> AsyncGenerator[Computed, None]:
        import torch

        works = [(fit.assignment(self._source), self._vectors.texts_of(fit.planned)) for fit in fits]
        async with self._turns:
            outcomes = compute_cells(works, self._vectors.embeddings, torch.device("cpu"))
            for _ in fits:
                yield await asyncio.wrap_future(self._pool.submit(next, outcomes))


class LocalEncoder(Encoders):
    """One copy of some models, which the constructor loads into this process, on a GPU if there is one."""

    _cpu_request = 64  # it has all the machine's cores

    def __init__(self, models: Sequence[Model], notices: Notices) -> None:
        import torch

        super().__init__(notices)
        self._models = dict[str, LoadedModel]()
        device, threads = self._device(), min(torch.get_num_threads(), usable_cores())
        for model in models:
            self._models[model.name] = loaded = LoadedModel(model, device, threads, self._models)
            self.profiles[model.name] = loaded.profile()
            for concern in loaded.concerns:
                notices.about(model.name, concern)

    async def serve(self, requests: Iterable[Call]) -> None:
        def answer(request: Call) -> Any:
            files = [request.images[0].dataset.read(request.images[1])] if request.images else []
            return getattr(self._models[request.model], request.method)(*files, *request.arguments())

        for request in requests:
            await request.receive(await asyncio.to_thread(answer, request))

    def _device(self) -> "torch.device":
        import torch

        from tasks.hardware.devices import gpu_problem

        if not torch.cuda.is_available() and not find_cards():
            return torch.device("cpu")
        if problem := gpu_problem():
            self.notices.unused_gpu(f"the CPU does the work, as torch cannot use the GPU: {problem}")
        return torch.device("cpu" if problem else "cuda")
