"""What a user asked for, as plain data that is carried out here or on a cluster's head."""

import errno
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from orchestrator.atomic import StorageError
from orchestrator.execution.options import RayFailedError, RayOptions
from orchestrator.terminal.reporter import Reporter
from tasks.errors import DownloadError, InputError

if TYPE_CHECKING:
    from orchestrator.sweepfile.schema import Sweep

FAILED, BAD_INPUT = 1, 2


@dataclass(frozen=True)
class Order:
    """A command and its options. Paths are as they were typed, and mean something where the order is carried out.

    Attributes:
        command: Which one.
        subject: The sweep file, or for `get` the dataset's name. `doctor` may have none.
        folder: Where the command writes: `--results`, `--output` or `--to`.
    """

    command: Literal["sweep", "embed", "fit", "check", "get", "doctor"]
    subject: str
    folder: str | None = None
    cache: str | None = None
    only: Sequence[str] = ()
    overrides: Sequence[str] = ()
    archives: Sequence[str] = ()
    force: bool = False
    ray: RayOptions = field(default_factory=RayOptions)

    @property
    def has_sweep(self) -> bool:
        """Whether the subject is a sweep file."""
        return self.command != "get" and (self.command != "doctor" or bool(self.subject))


def carry_out(
    order: Order, load: Callable[[], "Sweep"], reporter: Reporter, finished: Callable[[Path, bool], None]
) -> int:
    """Do it, and return the exit status. A sweep calls `finished` with its run's folder and whether cells failed."""
    from orchestrator.cache.store import cache_folder
    from orchestrator.commands.session import Session

    if order.command == "get":
        from orchestrator.commands.data_get import get_dataset

        folder = Path(order.folder or os.environ.get("ORCH_DATA") or "data").expanduser()
        get_dataset(order.subject, folder, [Path(path).expanduser() for path in order.archives], reporter)
        return 0
    cache, folder = cache_folder(order.cache), Path(order.folder or "results").expanduser()
    if order.command == "doctor":
        from orchestrator.commands.doctor import run_doctor

        with Session(order.ray, reporter) as session:
            found = run_doctor(load() if order.has_sweep else None, folder, cache, session, reporter, only=order.only)
        return FAILED if found else 0
    sweep = load()
    if order.command == "check":
        from orchestrator.commands.data_check import check_data

        check_data(sweep, cache, reporter, only=order.only)
        return 0
    with Session(order.ray, reporter) as session:
        if order.command == "embed":
            from orchestrator.commands.embed import run_embed

            return FAILED * bool(run_embed(sweep, folder, cache, session, reporter, only=order.only, force=order.force))
        if order.command == "fit":
            from orchestrator.commands.fit import run_fit

            return FAILED * run_fit(sweep, folder, cache, session, reporter, only=order.only)
        from orchestrator.commands.sweep import run_sweep

        done = run_sweep(sweep, folder, cache, session, reporter, only=order.only, force=order.force)
        reporter.note(f"{done.computed:,} computed, {done.cached:,} cached, {done.failed:,} failed")
        finished(done.folder, bool(done.failed))
        return FAILED * bool(done.failed)


def explaining(action: Callable[[], int], reporter: Reporter) -> int:
    """An action's exit status. What a user can mend becomes a message."""
    try:
        return action()
    except (InputError, StorageError, DownloadError, RayFailedError) as error:
        reporter.warn(str(error), kind="error")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = f"cannot write {error.filename}" if error.filename else "cannot write"
        reporter.warn(f"{where}: {error.strerror}. Nothing was damaged; mend that and run again.", kind="error")
        return FAILED


def point_to_run(reporter: Reporter, folder: Path, failed: bool) -> None:
    """Say where a finished run is."""
    reporter.note(f"See the results with: orch report {shlex.quote(str(folder))}")
    if failed:
        reporter.warn(f"the tracebacks are in {folder / 'run.json'}", kind="failed")
