"""Turning observations into a task's result, with its file of outcomes for each test image. Nothing here needs torch.

An observation is the small per-image record that remains after a split's images have been scored.
"""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, Split
from tasks.metrics import Columns, Metrics, Result
from tasks.metrics.bootstrap import Floats, Statistic, allow_for_drawn_pairs, interval, once, resample, resample_groups
from tasks.scoring.summary import Guesses, Summary
from tasks.study.settings import Evaluation

OUTCOMES_VERSION = 1
DRAWS_PREFIX = "draws/"
# An observation is a `Summary` in a task that predicts pairs, and `Guesses` in one that predicts objects.
Observation = Summary | Guesses
Observed = TypeVar("Observed", bound=Observation)


def pack_outcomes(arrays: Mapping[str, NDArray[Any]], draws: Mapping[str, Floats]) -> bytes:
    """Return the content of an `.npz` file that holds the per-image `arrays` and the bootstrap `draws`."""
    named: dict[str, Any] = {DRAWS_PREFIX + metric: values.astype(np.float32) for metric, values in draws.items()}
    named.update(arrays)
    np.savez_compressed(file := io.BytesIO(), format_version=OUTCOMES_VERSION, **named)
    return file.getvalue()


def outcomes_name(content: bytes) -> str:
    """Return the name of an outcomes file, which is a hash of its content."""
    return f"{hashlib.sha256(content).hexdigest()[:24]}.npz"


def read_outcome(path: Path, name: str) -> NDArray[Any] | None:
    """Return the array `name` from an outcomes file, or None if the file or the array is missing or damaged."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return arrays[name]
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


@dataclass(frozen=True)
class Scored(Generic[Observed]):
    """One method's scores of one split, which is all that a task needs to compute its metrics.

    Attributes:
        observation: The observation of the split's images.
        validation: The scores on which a bias is to be chosen, if any: those of `val`, or of each fold.
        cosines: Whether the scores are cosines although the method is not one of the paper's.
    """

    evaluation: Evaluation
    labels: Labels
    split: Split
    observation: Observed
    validation: Sequence["Scored[Observed]"] = ()
    cosines: bool = False

    @property
    def true_pairs(self) -> NDArray[np.int64]:
        """The `(n,)` true pair numbers of the split's images."""
        return self.labels.pairs_of(self.split)

    def measure(self) -> Result:
        """Return the result of the evaluation's task."""
        return resolve_name(self.evaluation.task_entry.code)(self)

    def result(
        self, statistic: Statistic, outcomes: Mapping[str, NDArray[Any]], tables: Mapping[str, Columns] | None = None
    ) -> Result:
        """Build a task's result from its `statistic`, which gives the metrics for any resampling of the images.

        Only the test split's result has intervals, `tables`, and the `outcomes` of single images.
        """
        count = len(self.true_pairs)
        metrics: Metrics = {
            name: None if np.isnan(value) else float(value) for name, (value,) in statistic(once(count)).items()
        }
        if self.split != "test":
            return Result(metrics)
        seen = self.labels.mask("train")
        if self.labels.groups is None:
            draws = resample(statistic, count)
        else:
            groups = self.labels.groups[self.labels.rows(self.split)]
            draws = resample_groups(statistic, groups, seen.ravel()[self.true_pairs])
        if self.labels.drawn_pairs():
            draws = allow_for_drawn_pairs(draws, statistic, self.true_pairs, seen)
            draws |= {name: np.full_like(draws[name], np.nan) for name in self.evaluation.task_entry.extremes}
        bounds = {
            name: interval(value, draws[name].clip(0, 100)) for name, value in metrics.items() if value is not None
        }
        packed = pack_outcomes(outcomes, draws)
        all_tables = {**(tables or {}), "outcomes": {"file": [outcomes_name(packed)]}}
        return Result(metrics, all_tables, {}, {name: ends for name, ends in bounds.items() if ends}, packed)


def join(parts: Sequence[Observation]) -> Observation:
    """Concatenate observations of different images, in order. The parts must all have the same type."""
    return type(parts[0])(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))
