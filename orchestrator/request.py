"""A command and its options as plain data, so that it can be run on this machine or sent to a cluster's head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.ray_options import RayOptions
from orchestrator.sweepfile.load import read_sweep, validate
from orchestrator.sweepfile.schema import Sweep


@dataclass(frozen=True)
class Request:
    """A command and its options. Paths are as the user typed them, and are resolved where the command runs.

    Attributes:
        command: The name of the command's module.
        subject: The sweep file, or for `data_get` the dataset's name. `doctor` may have none.
        folder: Where the command writes: `--results`, `--output` or `--to`.
        home: If the sweep file is the copy in a run's folder, the folder at which its relative paths start.
        plugins: The folder of the sweep's plug-ins, if that is not the sweep file's.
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
    home: str | None = None
    plugins: str | None = None
    on_head: bool = False
    ray: RayOptions = field(default_factory=RayOptions)

    @property
    def has_sweep(self) -> bool:
        """Whether the subject is a sweep file."""
        return self.command != "data_get" and (self.command != "doctor" or bool(self.subject))

    def load_sweep(self) -> Sweep:
        """Read and validate the sweep, without opening any of the files that it names."""
        path = Path(self.subject).expanduser()
        home = Path(self.home) if self.home else path.absolute().parent
        return validate(read_sweep(path, self.overrides), home, Path(self.plugins or path.absolute().parent))
