"""The table `groups`: each result's accuracy on the test images of each attribute, object and pair.

It is worked out from the run's outcomes and labels, so a run that lacks the file has the table too.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from orchestrator import events
from orchestrator.cache.keys import digest_of
from orchestrator.runs.files import KEY, SCHEMA, RunFiles, is_marked
from orchestrator.runs.frames import parquet
from tasks.atomic import write_file
from tasks.pairs import PairGrid
from tasks.scoring.summary import NO_PAIR
from tasks.study.tasks import TASKS

GROUPS_FILE = "groups.parquet"

_ABOUT = [name for name in SCHEMA if name not in ("metric", "value", "low", "high")]
_ACCURACIES = ("accuracy", "attr_acc", "obj_acc", "calibrated_accuracy")
_GROUP_COLUMNS = pl.Schema(
    {"kind": pl.String(), "attr": pl.String(), "obj": pl.String(), "seen": pl.Boolean(), "count": pl.Int64()}
    | dict.fromkeys(_ACCURACIES, pl.Float64())
)
_MADE_FROM = "orch.made_from"  # the Parquet metadata key of a hash of the results that the file describes


class Groups:
    """The groups of one split's test images: first its attributes, then its objects, and then its pairs."""

    def __init__(self, images: pl.DataFrame, attrs: list[str], objs: list[str]) -> None:
        self._attrs, self._objs = (
            images[kind].replace_strict(names, range(len(names))).to_numpy()
            for kind, names in (("attr", attrs), ("obj", objs))
        )
        self._grid, self._members, parts = PairGrid(len(attrs), len(objs)), [], []
        self._pairs = self._grid.number(self._attrs, self._objs)
        for kind, numbers in (("attr", self._attrs), ("obj", self._objs), ("pair", self._pairs)):
            _, firsts, members, counts = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
            named = images[firsts].select(("attr", "obj", "seen") if kind == "pair" else kind)
            parts.append(named.with_columns(kind=pl.lit(kind), count=counts))
            self._members.append(members)
        self._names = pl.concat(parts, how="diagonal")

    def accuracies(self, run: RunFiles, file: str, task: str) -> pl.DataFrame | None:
        """Return a row for each group, for the result whose outcomes are in `file`, or None if that cannot be read."""
        if (predicted := run.outcome(file, "predicted")) is None or len(predicted) != len(self._attrs):
            return None
        right = {"obj_acc": (predicted != NO_PAIR) & (self._grid.obj_of(predicted) == self._objs)}
        right["accuracy"] = right["obj_acc"]
        if TASKS[task].predicts_pairs:
            true, bias = self._pairs, run.outcome(file, "bias")
            right |= {"accuracy": predicted == true, "attr_acc": self._grid.attr_of(predicted) == self._attrs}
            if bias is not None and not np.isnan(bias):
                right["calibrated_accuracy"] = run.outcome(file, "calibrated") == true
        frame = self._names.with_columns(
            pl.Series(name, self._percent(right[name])) if name in right else pl.lit(None).alias(name)
            for name in _ACCURACIES
        )
        return frame.select(_GROUP_COLUMNS.names()).cast(dict(_GROUP_COLUMNS))  # type: ignore[arg-type]  # Polars wants an exact key type

    def _percent(self, right: NDArray[np.bool_]) -> NDArray[Any]:
        return np.concatenate([100 * np.bincount(members, right) / np.bincount(members) for members in self._members])


def read_groups(run: RunFiles) -> pl.DataFrame:
    """Return a run's table of groups, from its file if that is up to date."""
    results = _results(run)
    if _is_current(path := run.folder / GROUPS_FILE, results):
        return pl.read_parquet(path.read_bytes())
    return _work_out(run, results)


def save_groups(run: RunFiles) -> None:
    """Write a run's table of groups, unless the file is up to date or is the user's own."""
    results, path = _results(run), run.folder / GROUPS_FILE
    if os.path.lexists(path) and not is_marked(path):
        events.warn(f"{path} is not orch's, so it stays as it is. In Python, `run.table(\"groups\")` gives orch's.")
    elif not _is_current(path, results):
        write_file(path, parquet(_work_out(run, results), {_MADE_FROM: _digest(results)}))


def discard_groups(folder: Path) -> None:
    """Delete the table of groups that orch wrote, as it would contradict the results that are about to change."""
    if is_marked(path := folder / GROUPS_FILE):
        path.unlink(missing_ok=True)


def _results(run: RunFiles) -> pl.DataFrame:
    """Return a row for each result that has outcomes, with its settings and the `file` of those outcomes."""
    place = ["experiment", *KEY]
    settings = run.metrics.select(_ABOUT).unique(place, maintain_order=True)
    return settings.join(
        run.table("outcomes").select(*place, "file"), on=place, nulls_equal=True, maintain_order="left"
    )


def _digest(results: pl.DataFrame) -> str:
    return digest_of([results.columns, results.rows()])


def _is_current(path: Path, results: pl.DataFrame) -> bool:
    return is_marked(path) and pl.read_parquet_metadata(io.BytesIO(path.read_bytes())).get(_MADE_FROM) == _digest(
        results
    )


def _work_out(run: RunFiles, results: pl.DataFrame) -> pl.DataFrame:
    def parts() -> Iterator[pl.DataFrame]:
        splits = results.with_row_index().group_by("model", "dataset", "split_seed", maintain_order=True)
        for split, members in splits:
            if tested := run.test_images(*split):
                groups = Groups(*tested)
                for index, file, task in members.select("index", "file", "task").rows():
                    if (part := groups.accuracies(run, file, task)) is not None:
                        yield part.with_columns(index=pl.lit(index, pl.UInt32))

    rows = pl.concat([pl.DataFrame(schema={**_GROUP_COLUMNS, "index": pl.UInt32()}), *parts()])
    return results.select(_ABOUT)[rows["index"]].hstack(rows.drop("index"))
