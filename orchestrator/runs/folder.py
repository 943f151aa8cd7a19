"""Finds and reads runs."""

import json
from pathlib import Path
from textwrap import shorten
from typing import cast

import polars as pl
from pydantic import TypeAdapter, ValidationError

from orchestrator.escaping import inert
from orchestrator.runs.files import METRICS_FILE, RECORD_FILE, RUN_VERSION, SCHEMA, RunFiles, read_table
from orchestrator.runs.groups import read_groups
from orchestrator.runs.record import RunRecord
from tasks.atomic import file_name
from tasks.errors import InputError, counted, first_line, suggest
from tasks.migration import upgraded_record

# A table of metrics that lacks one of these columns is damaged.
_ESSENTIAL = ("experiment", "task", "model", "dataset", "world", "method", "metric", "cell", "value")


class NewerRunError(InputError):
    """The run was written by a later release, in a format that this one cannot read."""


class Run(RunFiles):
    """A run as read from disk: its `folder`, its `record` (the content of `run.json`), and its `metrics`."""

    def __repr__(self) -> str:
        cells = self.record["cells"]
        names = {key: [str(cell.get(key)) for cell in cells] for key in ("experiment", "model", "dataset")}
        names["method"] = [method for cell in cells for method in cell["methods"]]
        size = (
            f"{counted(len({cell['cell'] for cell in cells}), 'cell')}, {counted(len(self.metrics), 'row')} of metrics"
        )
        lines = [f"Run {self.record['name']!r} in {self.folder}: {self.record['status']}, {size}"]
        lines += [f"  {key}s: {shorten(', '.join(dict.fromkeys(found)), 100)}" for key, found in names.items() if found]
        return "\n".join(map(inert, lines))

    def table(self, name: str) -> pl.DataFrame:
        """Read one of the run's tables, such as `curves` or `groups`. It is empty if its file is missing or damaged."""
        return read_groups(self) if name == "groups" else super().table(name)


def load_run(run: str | Path | None = None, *, results: str | Path = "results") -> Run:
    """Load a run by its folder or its sweep's name. By default, load the latest run under `results`.

    Raises:
        InputError: If there is no such run, or it is damaged or of a newer format.
    """
    return read_run(find_run(None if run is None else str(run), Path(results).expanduser()))


def find_run(run: str | None, results: Path) -> Path:
    """Return the folder of a run given by its path or its sweep's name. By default, return the run written last."""
    records = {path.parent.name: path for path in sorted(results.glob(f"*/{RECORD_FILE}"))}
    if run is None:
        if (results / RECORD_FILE).is_file():
            return results
        if not records:
            raise InputError(f"{results}: no runs here. Run `orch sweep` first, or point --results at their folder.")
        return max(records.values(), key=lambda path: path.stat().st_mtime_ns).parent
    path = Path(run).expanduser()
    for folder in (path.parent if path.name in (METRICS_FILE, RECORD_FILE) else path, results / file_name(run)):
        if (folder / RECORD_FILE).is_file():
            return folder
    hint = f" In {results}: {suggest(run, records)}" if records else ""
    raise InputError(f"{run}: this is no run's folder, as it has no {RECORD_FILE}.{hint}")


def read_run(folder: Path) -> Run:
    """Read a run.

    Raises:
        InputError: If a file is missing, damaged, or of a newer format.
    """
    path = folder / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > RUN_VERSION:
            raise NewerRunError(
                f"{path}: this run has format {record['format_version']}, and this orch reads up to {RUN_VERSION}. "
                "Upgrade orch."
            )
        TypeAdapter(RunRecord).validate_python(record := upgraded_record(record))
        path = folder / METRICS_FILE
        return Run(folder, cast(RunRecord, record), read_table(path, SCHEMA, _ESSENTIAL))
    except ValidationError as error:
        cause = "{}: {}".format(".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pl.exceptions.PolarsError) as error:
        cause = first_line(error)
    raise InputError(f"{path}: missing or damaged ({cause}). Run the sweep again; what is cached is not recomputed.")
