"""The backend on Ray: an actor for each encoder's device, and a Ray task for each cell. Ray must be running."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import ray
from ray.util.metrics import Counter

from orchestrator import events
from orchestrator.execution.actor_pool import ActorPool, Actors
from orchestrator.execution.backend import Backend, Compute, Notices
from orchestrator.execution.computing import CellTask, Computed, SubjectVectors
from orchestrator.execution.networks import Network
from orchestrator.execution.resources import ATTEMPTS, CRASHES, GaveUpError, Resources
from orchestrator.execution.workers import run_cell
from orchestrator.ray_options import POLL_SECONDS, RayOptions
from tasks.errors import counted
from tasks.hardware.cards import find_cards, probe_machine

_READ_AHEAD_BYTES = 512 << 20
_CHECK_SECONDS = 5.0
_run_cell = ray.remote(max_retries=0)(run_cell)
# A process holds on to the first GPU that it used, and to memory there, until it exits. So a GPU worker runs one cell.
_run_cell_on_gpu = ray.remote(max_retries=0, max_calls=1)(run_cell)


class RayBackend(Backend):
    """The nodes of the Ray that this process has started or joined."""

    def __init__(self, options: RayOptions, notices: Notices) -> None:
        super().__init__(notices)
        self._resources = resources = Resources(options)
        self.actors = Actors(resources, notices)
        self._room, self._held, self._cells = min(node.object_store for node in resources.nodes) // 2, 0, 0
        self._one_reader, self._queue, self._cell_ended = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._submitted: list[bool] = []  # for each cell that Ray has been given, whether it has no core of its own
        self._counter = Counter("orch_cells", "Cells and trials that have been computed")
        events.note(f"Running on {counted(resources.cpus, 'CPU core')} and {counted(resources.gpus, 'GPU')}")
        if options.address is None and not options.cpu and not resources.gpus and find_cards():
            problems = [problem for problem in probe_machine().gpus.values() if problem]
            reason = f"torch cannot use its GPU: {problems[0]}" if problems else "Ray was started without its GPU."
            notices.unused_gpu(f"this machine's CPU does all the work, as {reason}")

    def encoders(self, networks: Sequence[Network]) -> AbstractAsyncContextManager[ActorPool]:
        return ActorPool(self.actors, networks).started()

    @asynccontextmanager
    async def holding(self, read: Callable[[], SubjectVectors]) -> AsyncIterator[Compute]:
        """Put a subject's vectors into the object store, once half of it has room for them or nothing else is there.

        Beyond `_READ_AHEAD_BYTES`, no further subject is read until only two cells remain for each core.
        """
        async with self._one_reader:
            while self._held > _READ_AHEAD_BYTES:
                await asyncio.sleep(POLL_SECONDS)
                if self._cells <= 2 * self._resources.cpus:
                    break
            embeddings, tables = await asyncio.to_thread(read)
            labels, sizes = embeddings.labels, [*(table.vectors.nbytes for table in tables), embeddings.nbytes]
            while self._held and self._held + sum(sizes) > self._room:
                await asyncio.sleep(POLL_SECONDS)
            stored = await asyncio.to_thread(list, map(ray.put, [*tables, embeddings]))
            self._held += sum(sizes)
        del embeddings, tables  # the object store holds copies

        async def compute(task: CellTask, waiting: int) -> Computed:
            text_bytes = sum(sizes[place] for place in task.tables.values())
            needs = partial(self._resources.cell_options, task, labels, sizes[-1], text_bytes, waiting=waiting)
            self._cells += 1
            try:
                return await self._compute(task, needs, [stored[-1], *(stored[each] for each in task.tables.values())])
            finally:
                self._cells -= 1

        try:
            yield compute
        finally:
            self._held -= sum(sizes)

    def hardware(self) -> dict[str, Any]:
        return {"nodes": [asdict(node) for node in self._resources.known.values()]}

    async def _compute(self, task: CellTask, needs: Callable[[], dict[str, Any]], vectors: Sequence[Any]) -> Computed:
        """Run a cell's Ray task. Run it again if its worker dies, or if no node is left that has what it `needs`."""
        name, crashes = f"{'trial' if task.is_trial else 'cell'} {task.label}", 0
        while True:
            async with self._admitted() as shares_cores:
                options, nodes = needs() | ({"num_cpus": 0} if shares_cores else {}), self._resources.nodes
                # A task that only the running nodes may take gives the autoscaler no reason to start another.
                selector = {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"}
                function = _run_cell_on_gpu if options["num_gpus"] else _run_cell
                limits = max(options["num_cpus"], 1), self._resources.options.cell_seconds
                task_ref = function.options(name=name, label_selector=selector, **options).remote(
                    task, *limits, *vectors
                )
                outcome = asyncio.wrap_future(task_ref.future())
                try:
                    while not (await asyncio.wait([outcome], timeout=_CHECK_SECONDS))[0]:
                        if not self._resources.can_place(options, nodes):
                            break
                    else:
                        self._counter.inc()
                        return outcome.result()
                except CRASHES as error:
                    crashes += 1
                    if crashes >= ATTEMPTS:
                        raise GaveUpError("its worker") from error
                finally:
                    if outcome.cancel():
                        ray.cancel(task_ref, force=True)

    @asynccontextmanager
    async def _admitted(self) -> AsyncIterator[bool]:
        """Wait until a cell may be given to Ray, and yield whether it must do without a core of its own.

        Ray is given two cells for each core, so that later ones can use a node that joins. Encoders on CPUs may hold
        every core for hours. Until they let go, one cell at a time shares their cores.
        """
        actors, resources = self.actors, self._resources
        async with self._queue:
            while True:
                shares_cores = not resources.wants_gpus and bool(actors.started) and not actors.has_free_device
                if not any(self._submitted) if shares_cores else len(self._submitted) < 2 * resources.cpus:
                    break
                self._cell_ended.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._cell_ended.wait(), POLL_SECONDS)
            self._submitted.append(shares_cores)
        try:
            yield shares_cores
        finally:
            self._submitted.remove(shares_cores)
            self._cell_ended.set()
