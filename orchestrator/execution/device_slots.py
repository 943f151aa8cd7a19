"""Sharing devices among models. A slot is one GPU, or a few CPU cores, on which one encoder actor runs."""

import asyncio
import time

from orchestrator import events
from orchestrator.execution.notices import Notices
from orchestrator.execution.resources import Resources
from tasks.errors import InputError

POLL_SECONDS = 0.1

_AHEAD = 2  # actors that may wait for a node, which is what makes an autoscaler start one
_REMINDER_SECONDS = 60.0


class DeviceSlots:
    """The places where an encoder can run. A model that has none comes before one that wants another."""

    def __init__(self, resources: Resources, notices: Notices) -> None:
        self.resources, self.notices = resources, notices
        self._taken, self._queue = 0, asyncio.Lock()
        self._ahead = _AHEAD if resources.options.address is not None else 0
        self._lacking_since: float | None = None
        self._reminders = 0

    async def take_first(self) -> None:
        """Wait for a slot, in turn."""
        async with self._queue:
            while self._taken >= max(self.resources.actor_slots + self._ahead, 1):
                await asyncio.sleep(POLL_SECONDS)
            self._taken += 1

    def take_spare(self, *, worth_a_node: bool) -> bool:
        """Take a slot if no model is waiting for it; even one that a new node would bring, if that is worth it."""
        spare = not self._queue.locked() and self._taken < self.resources.actor_slots + self._ahead * worth_a_node
        self._taken += spare
        return spare

    def release(self) -> None:
        """Give a slot back."""
        self._taken -= 1

    def watch(self) -> None:
        """Say now and then that there is no GPU, if so. Whoever waits for an actor calls it.

        Raises:
            InputError: If there has been none for too long.
        """
        if not self.resources.wants_gpus or self.resources.gpus:
            self._lacking_since, self._reminders = None, 0
            return
        self._lacking_since = self._lacking_since or time.monotonic()
        waited, limit = time.monotonic() - self._lacking_since, self.resources.options.gpu_wait_seconds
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
