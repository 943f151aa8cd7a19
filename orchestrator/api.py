"""Running sweeps and reading runs from Python."""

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
from orchestrator.display import Display
from orchestrator.exit_status import BAD_INPUT
from orchestrator.interrupts import INTERRUPTED
from orchestrator.planning.selection import as_options
from orchestrator.ray_options import RayOptions
from orchestrator.report.result_table import Layout, ResultTable
from orchestrator.request import Request
from orchestrator.runs.files import KEY
from orchestrator.runs.folder import Run, find_run, read_run
from orchestrator.runs.predictions import predictions_of
from orchestrator.sweepfile.document import SweepDocument
from orchestrator.sweepfile.load import read_sweep, validate
from orchestrator.sweepfile.overrides import apply_override
from tasks.errors import InputError, suggest
from tasks.filenames import file_name
from tasks.study.axes import AXES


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
    filters = as_options(only)
    options, chosen = RayOptions(cpu=cpu, always=ray), Path(cluster) if cluster else None
    request = Request(
        "sweep", "", str(results), str(cache) if cache else None, filters, overrides, force=force, ray=options
    )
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


def load_run(run: str | Path | None = None, *, results: str | Path = "results") -> Run:
    """Load a run by its folder or its sweep's name. By default, load the latest run under `results`.

    Raises:
        InputError: If there is no such run, or it is damaged or of a newer format.
    """
    return read_run(find_run(None if run is None else str(run), Path(results).expanduser()))


def predictions(run: Run, **columns: Any) -> pl.DataFrame:
    """Return a row for each test image, with its labels and its predictions without bias and with the calibrated bias.

    Args:
        run: The run to read.
        **columns: Values of the metrics' columns, such as `method="gls_pair"`, that single out one result.

    Raises:
        InputError: If `columns` do not match exactly one result, or the run lacks that result's outcomes.
    """
    if unknown := [name for name in columns if name not in run.metrics.columns]:
        raise InputError(f"unknown column {unknown[0]!r}. {suggest(unknown[0], run.metrics.columns)}")
    columns |= {name: None for name, value in columns.items() if name in AXES and value == AXES[name].no_limit}
    rows = run.metrics.filter(True, *(pl.col(name).eq_missing(value) for name, value in columns.items()))
    found = run.table("outcomes").join(rows.select(*KEY, "split_seed"), on=KEY, nulls_equal=True).unique(KEY)
    if len(found) != 1:
        raise InputError(f"{len(found):,} results have these values, and one is needed.")
    return predictions_of(run, found.row(0, named=True), found["file"].item())


def make_table(
    *runs: Run | str | Path,
    rows: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    metric: str | Sequence[str] = (),
    only: Mapping[str, Any] | None = None,
    intervals: bool = False,
    sd: bool = False,
    decimals: int = 1,
    best: str | None = None,
    published: str | Path | None = None,
    mean: bool = False,
    results: str | Path = "results",
) -> ResultTable:
    """Return one table of results, as `orch table` writes it. Its `notes` are also printed.

    Args:
        *runs: The runs, or their folders or names. By default, the latest run under `results` is used.
        rows: The axis of the rows, or several. By default, the rows have whichever axes vary.
        columns: The axis of the columns, or several. The default is `dataset`.
        metric: The metric to show, or several. The default is the metric by which the results are ranked.
        only: For each key, the value or the list of values to keep.
        intervals: Whether to show each number's 95% interval.
        sd: Whether to show the standard deviation of each mean over splits or seeds.
        decimals: How many decimals to show.
        best: Whether the best of each `column` or `row` is in bold, or `none`. By default, methods are compared.
        published: A table of figures to quote, with the columns method, dataset, metric, value and cite.
        mean: Whether to add the mean over the datasets.
        results: The folder that holds a folder for each run.

    Raises:
        InputError: If an argument does not fit the runs, or if several results fall in one place.
    """
    if not isinstance(decimals, int) or not 0 <= decimals <= 15:
        raise InputError(f"decimals must be a whole number from 0 to 15, not {decimals!r}.")
    found = [run if isinstance(run, Run) else load_run(run, results=results) for run in runs or [None]]
    rows, columns, metric = (
        names.replace(",", " ").split() if isinstance(names, str) else names for names in (rows, columns, metric)
    )
    quoted = Path(published).expanduser() if published else None
    table = ResultTable(
        found, Layout(rows, columns, metric, as_options(only), intervals, sd, decimals, best, quoted, mean)
    )
    with events.listening(Display()):
        for note in table.notes:
            events.warn(note, kind="note")
    return table
