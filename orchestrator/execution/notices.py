"""Warnings about devices, which come up while a command is running."""

from orchestrator import events


class Notices:
    """A collector that shows each warning once and adds it to the list `kept`, which a sweep saves with its run."""

    def __init__(self) -> None:
        self.kept: list[str] = []
        self._shown: set[str] = set()
        self._unused_gpus: list[str] = []

    def about(self, subject: str, notice: str | None) -> None:
        """Warn that `notice`, if there is one, applies to `subject`, which names a cell or a model.

        A notice is shown for its first subject only, but is added to `kept` for every subject.
        """
        if notice and (message := f"{subject} {notice}") not in self.kept:
            self.kept.append(message)
            if notice not in self._shown:
                self._shown.add(notice)
                events.warn(message)

    def unused_gpu(self, message: str) -> None:
        """Warn that a GPU lies idle while a CPU does its work. That can cost days, so it is said again at the end."""
        if message not in self._unused_gpus:
            self._unused_gpus.append(message)
            self.kept.append(message)
            events.warn(message, kind="GPU NOT USED")

    def repeat(self) -> None:
        """Show the first warning about an unused GPU again, as progress output may have pushed it off the screen."""
        for message in self._unused_gpus[:1]:
            events.warn(message, kind="GPU NOT USED")
