"""Warnings about devices, which come up while a command is running."""

from orchestrator import events


class Notices:
    """Shows each warning once, and adds it to the list `kept`, which a sweep saves with its run."""

    def __init__(self, kept: list[str]) -> None:
        self._kept = kept
        self._told: set[str] = set()
        self._unused_gpus: list[str] = []

    def about(self, subject: str, notice: str | None) -> None:
        """Warn that `notice`, if there is one, applies to a cell or a model. Further subjects are only kept."""
        if notice and (message := f"{subject} {notice}") not in self._kept:
            self._kept.append(message)
            if notice not in self._told:
                self._told.add(notice)
                events.warn(message)

    def unused_gpu(self, message: str) -> None:
        """Warn that a GPU lies idle while a CPU does its work. That can cost days, so it is said again at the end."""
        if message not in self._unused_gpus:
            self._unused_gpus.append(message)
            self._kept.append(message)
            events.warn(message, kind="GPU NOT USED")

    def repeat(self) -> None:
        """Say again what the progress of the work may have pushed off the screen."""
        for message in self._unused_gpus[:1]:
            events.warn(message, kind="GPU NOT USED")
