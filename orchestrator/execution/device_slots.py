"""Sharing devices among models. A slot is one GPU, or a few CPU cores, on which one encoder actor runs."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator import events
from orchestrator.execution.notices import Notices
from orchestrator.execution.resources import Resources
from orchestrator.ray_options import POLL_SECONDS
from tasks.errors import InputError

_MOST_PENDING_ACTORS = 2  # actors allowed beyond the existing slots; a pending actor makes the autoscaler add a node
_REMINDER_SECONDS = 60.0


class DeviceSlots:
    """The count of slots in use. A model that waits for its first slot has priority over one that wants another."""

    def __init__(self, resources: Resources, notices: Notices) -> None:
        self.resources, self.notices = resources, notices
        self._taken, self._queue = 0, asyncio.Lock()
        self._most_pending = _MOST_PENDING_ACTORS if resources.options.address is not None else 0
        self._no_gpu_since: float | None = None
        self._reminders = 0
        self._cell_queue, self._is_lent = asyncio.Lock(), False

    @asynccontextmanager
    async def turn_of_cell(self) -> AsyncIterator[bool]:
        """Wait until a cell may be given to Ray, and yield whether it must do without a core of its own.

        Encoders on CPUs may hold every core for hours. Until they let go, one cell at a time shares their cores.
        """
        async with self._cell_queue:
            while (shares_cores := self._hold_every_core) and self._is_lent:
                await asyncio.sleep(POLL_SECONDS)
            self._is_lent |= shares_cores
        try:
            yield shares_cores
        finally:
            if shares_cores:
                self._is_lent = False

    @property
    def _hold_every_core(self) -> bool:
        return not self.resources.wants_gpus and self._taken >= max(self.resources.actor_slots, 1)

    async def take_first(self) -> None:
        """Wait for a model's first slot and take it. Models are served in the order in which they ask."""
        async with self._queue:
            while self._taken >= max(self.resources.actor_slots + self._most_pending, 1):
                await asyncio.sleep(POLL_SECONDS)
            self._taken += 1

    def take_spare(self, *, worth_a_node: bool) -> bool:
        """Take an extra slot if one is free and no model is waiting, and return whether a slot was taken.

        With `worth_a_node`, the slot may be on a node that the autoscaler has yet to start.
        """
        if self._queue.locked():
            return False
        pending_allowed = self._most_pending if worth_a_node else 0
        if self._taken >= self.resources.actor_slots + pending_allowed:
            return False
        self._taken += 1
        return True

    def release(self) -> None:
        """Give a slot back."""
        self._taken -= 1

    def watch(self) -> None:
        """Remind the user periodically if the cluster has no GPU. Call this repeatedly while waiting for an actor.

        Raises:
            InputError: If the cluster has had no GPU for longer than `--gpu-wait`.
        """
        if not self.resources.wants_gpus or self.resources.gpus:
            self._no_gpu_since, self._reminders = None, 0
            return
        self._no_gpu_since = self._no_gpu_since or time.monotonic()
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
