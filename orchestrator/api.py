"""Running sweeps from Python, and the other functions that `orchestrator` exports."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator import events
from orchestrator.cluster.target import Target
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.events import Display
from orchestrator.planning.selection import as_options
from orchestrator.ray_options import RayOptions
from orchestrator.report.result_table import make_table
from orchestrator.request import Request
from orchestrator.runs.files import Run, load_run, predictions, read_run
from orchestrator.sweepfile.document import SweepDocument, apply_override
from orchestrator.sweepfile.load import read_sweep, validate
from orchestrator.termination import BAD_INPUT, INTERRUPTED
from tasks.atomic import file_name
from tasks.errors import InputError

__all__ = ["SweepError", "load_run", "make_table", "predictions", "run_sweep"]


class SweepError(Exception):
    """Some cells of a sweep failed. The results of the other cells are saved, and are available as `run`."""

    def __init__(self, run: Run) -> None:
        errors = dict.fromkeys(failure["error"] for failure in run.record["failures"])
        super().__init__(f"cells of {run.folder} failed: {'; '.join(errors)}")
        self.run = run


def run_sweep(
    sweep: str | Path | Mapping[str, Any],
    *,
    results: str | Path = "results",
    cache: str | Path | None = None,
    only: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    force: bool = False,
    local: bool = False,
    address: str | None = None,
    cluster: str | Path | None = None,
    cpu: bool = False,
    quiet: bool = False,
    ray: bool = False,
) -> pl.DataFrame:
    """Run a sweep as `orch sweep` does, and return the run's metrics.

    Args:
        sweep: A sweep file, or its content as a dict. A dict's paths start at the current folder.
        results: The folder that holds a folder for each run.
        cache: The cache's folder.
        only: Filters like those of `--only`: for each key, the value or the list of values to keep.
        overrides: Changes to the sweep like those of `--set`, such as `models.m.name=x`.
        force: Whether to recompute what is cached.
        local: Whether to run on this machine, even if a cluster is configured.
        address: The address of a cluster's dashboard, or of a running Ray to join.
        cluster: The file with which `ray up` started the cluster.
        cpu: Whether to use no GPU.
        quiet: Whether to print only warnings.
        ray: Whether to start Ray even if the cells would be done sooner without it.

    Raises:
        InputError: Before any work, if the sweep or its data is not usable.
        SweepError: If cells failed.
    """
    filters, cache = as_options(only), str(cache) if cache else None
    options, chosen = RayOptions(cpu=cpu, always=ray), Path(cluster) if cluster else None
    request = Request("sweep", "", str(results), cache, filters, overrides, force=force, ray=options)
    if isinstance(sweep, Mapping):
        document = SweepDocument(Path("sweep"), json.loads(json.dumps(sweep, default=os.fspath)))
        for option in overrides:
            apply_override(document, option)
        named = document.data.get("cluster")
        target = Target.choose(local=local, address=address, cluster=chosen, named=named and Path(named))
        if target.takes_jobs:
            raise InputError("a sweep travels to a cluster as a file. Save it as one, or pass local=True.")
    else:
        request, document = replace(request, subject=str(sweep)), read_sweep(Path(sweep).expanduser(), overrides)
        target = target_of(request, local=local, address=address, cluster=chosen)
    with events.listening(Display(quiet=quiet)):
        status = dispatch(request, target, lambda: validate(document, document.path.absolute().parent))
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    if status == BAD_INPUT:
        raise InputError("the cluster's head refused the sweep; its message is above.")
    run = read_run(Path(results).expanduser() / file_name(str(document.data.get("name") or document.path.stem)))
    if status:
        raise SweepError(run)
    return run.metrics
