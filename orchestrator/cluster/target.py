"""Choosing where a command runs: on this machine or on a cluster."""

import os
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from orchestrator.cache.keys import read_checked_json, write_checked_json
from orchestrator.cache.store import cache_folder
from tasks.errors import InputError

_LAST_CLUSTER_FILE = "last-cluster"


class NotUpError(InputError):
    """A cluster does not answer."""


@dataclass(frozen=True)
class Target:
    """The place where a command runs: a cluster's launcher `file`, a Ray `address`, or with neither, this machine."""

    file: str | None = None
    address: str | None = None

    @classmethod
    def choose(cls, *, local: bool, address: str | None, cluster: Path | None, named: Path | None = None) -> Self:
        """Return the target that the options select.

        The order of precedence is `--local`, `--address`, `RAY_ADDRESS`, `--cluster`, and last the cluster file that
        the sweep names (`named`).
        """
        address = address or os.environ.get("RAY_ADDRESS")
        if local or address == "local":
            return cls()
        if address and "://" in address and not address.startswith(("http://", "https://")):
            raise InputError(f"the address {address} is not supported. Give the dashboard's, such as http://HOST:8265.")
        if address:
            return cls(address=address.rstrip("/"))
        return cls(str(file.expanduser().resolve()) if (file := cluster or named) else None)

    @classmethod
    def of_jobs(cls, address: str | None, cluster: Path | None) -> Self:
        """Return the cluster for a command about jobs: the cluster given, or else the one that was used last.

        Raises:
            InputError: If there is no such cluster, or the address given does not take jobs.
        """
        if (target := cls.choose(local=False, address=address, cluster=cluster)).takes_jobs:
            return target
        if target.address is None and (last := read_checked_json(cache_folder() / _LAST_CLUSTER_FILE)):
            return cls(**last)
        raise InputError(
            "only a sweep on a cluster is a job. Give --cluster FILE or --address http://HOST:8265; "
            "for a sweep on this machine, see `orch report`."
        )

    @property
    def takes_jobs(self) -> bool:
        """Whether a command is submitted to the target as a Ray job, rather than run by this process."""
        return bool(self.file or (self.address and "://" in self.address))

    def remember(self) -> None:
        """Save this target as the cluster that `of_jobs` returns by default."""
        write_checked_json(cache_folder() / _LAST_CLUSTER_FILE, asdict(self))

    def not_up(self, cause: str) -> NotUpError:
        """Return the error to raise when this cluster does not answer."""
        start = (
            f"Start it with `ray up {shlex.quote(self.file)}`"
            if self.file
            else "Check the address, start it with `ray up`"
        )
        return NotUpError(
            f"the cluster {self.file or self.address} is not up: {cause}. {start}, or run on this machine with --local."
        )
