"""A command and its options as plain data, so that it can be run on this machine or sent to a cluster's head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.ray_options import RayOptions


@dataclass(frozen=True)
class Request:
    """A command and its options. Paths are as the user typed them, and are resolved where the command runs.

    Attributes:
        command: The name of the command's module.
        subject: The sweep file, or for `data_get` the dataset's name. `doctor` may have none.
        folder: Where the command writes: `--results`, `--output` or `--to`.
        on_head: Whether it has been sent to a cluster's head, and runs there.
    """

    command: Literal["sweep", "embed", "fit", "data_check", "data_get", "doctor"]
    subject: str
    folder: str | None = None
    cache: str | None = None
    only: Sequence[str] = ()
    overrides: Sequence[str] = ()
    archives: Sequence[str] = ()
    force: bool = False
    keep_split: bool = False
    on_head: bool = False
    ray: RayOptions = field(default_factory=RayOptions)

    @property
    def has_sweep(self) -> bool:
        """Whether the subject is a sweep file."""
        return self.command != "data_get" and (self.command != "doctor" or bool(self.subject))
