"""The workplace on Ray: an actor for each encoder's device, and a Ray task for each cell. Ray must be running."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict
from typing import Any

from orchestrator import events
from orchestrator.execution.actor_pool import ActorPool
from orchestrator.execution.device_slots import DeviceSlots
from orchestrator.execution.inputs import InputStore
from orchestrator.execution.loaded_model import Model
from orchestrator.execution.notices import Notices
from orchestrator.execution.ray_cells import RayExecutor
from orchestrator.execution.reading import VectorReader
from orchestrator.execution.resources import Resources
from orchestrator.execution.workplace import Workplace
from orchestrator.planning.plan import WorkUnit
from orchestrator.ray_options import RayOptions
from orchestrator.sources.base import Source
from tasks.errors import counted
from tasks.hardware.cards import find_cards
from tasks.hardware.machine import probe_machine


class OnRay(Workplace):
    """The nodes of the Ray that this process has started or joined."""

    def __init__(self, options: RayOptions, notices: Notices) -> None:
        super().__init__(notices)
        self._resources = resources = Resources(options)
        self._slots = DeviceSlots(resources, notices)
        self._store = InputStore(min(node.object_store for node in resources.nodes) // 2, lambda: resources.cpus)
        events.note(f"Running on {counted(resources.cpus, 'CPU core')} and {counted(resources.gpus, 'GPU')}")
        if options.address is None and not options.cpu and not resources.gpus and find_cards():
            problems = [gpu.problem for gpu in probe_machine().gpus if gpu.problem]
            reason = f"torch cannot use its GPU: {problems[0]}" if problems else "Ray was started without its GPU."
            notices.unused_gpu(f"this machine's CPU does all the work, as {reason}")

    def encoders(self, models: Sequence[Model]) -> AbstractAsyncContextManager[ActorPool]:
        return ActorPool(self._slots, models).started()

    def room_for_weights(self) -> int:
        most, memory = super().room_for_weights(), self._resources.actor_memory
        return min(most, memory // 2) if memory else most

    @asynccontextmanager
    async def executor(
        self, reader: VectorReader, source: Source, units: Sequence[WorkUnit]
    ) -> AsyncIterator[RayExecutor]:
        async with self._store.holding(reader, source, units) as inputs:
            yield RayExecutor(reader.tracker, source, inputs, self._slots)

    def hardware(self) -> dict[str, Any]:
        return {"nodes": [asdict(node) for node in self._resources.known.values()]}
