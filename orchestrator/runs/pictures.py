"""Saves a run's thumbnails: samples of each dataset, and the most confident mistakes of each model's best result."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Subject
from orchestrator.runs.files import PICTURES
from orchestrator.runs.folder import Run
from orchestrator.runs.frames import parquet, storable
from orchestrator.runs.scores import rankings, scores_of
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.atomic import write_file
from tasks.errors import InputError
from tasks.images.decoding import BadImageError, thumbnail
from tasks.study.tasks import TASKS

_COUNT = 12


def save_pictures(run: Run, sources: Mapping[Subject, Source], cache: Cache) -> None:
    """Write `pictures.parquet`.

    For a dataset that this run did not load, the earlier samples are kept. So are the earlier mistakes, as long as
    their result is still the best.
    """
    datasets = {name: source.dataset for (_, name), source in sources.items()}
    rows = [row for dataset in datasets.values() for row in _samples(dataset, cache)]
    earlier = run.table("pictures")
    rows += earlier.filter(pl.col("outcomes").is_null(), ~pl.col("dataset").is_in(list(datasets))).to_dicts()
    for best in (order[0].parts[0] for order in rankings(scores_of(run), ("model", "dataset", "task"))):
        if source := sources.get((best["model"], best["dataset"])):
            rows += _mistakes(run, best.outcomes, best["task"], source.dataset.at(best["split_seed"]), cache)
        elif best.outcomes:
            rows += earlier.filter(dataset=best["dataset"], outcomes=best.outcomes).to_dicts()
    write_file(run.folder / "pictures.parquet", parquet(pl.DataFrame(rows, PICTURES).unique(maintain_order=True)))


def _samples(dataset: Dataset, cache: Cache) -> Iterator[dict[str, Any]]:
    """Yield a picture of a random training image for each of up to `_COUNT` pairs."""
    rows = np.random.RandomState(0).permutation(dataset.labels.rows("train"))
    firsts = rows[np.sort(np.unique(dataset.labels.pairs[rows], return_index=True)[1])[:_COUNT]]
    for row in sorted(firsts, key=lambda row: dataset.labels.pairs[row]):
        yield from _picture(dataset, row, cache)


def _mistakes(run: Run, file: str | None, task: str, dataset: Dataset, cache: Cache) -> Iterator[dict[str, Any]]:
    """Yield pictures of the test images that were predicted wrongly by the widest margin, worst first."""
    predicted, leads, labels = run.outcome(file, "predicted"), run.outcome(file, "lead"), dataset.labels
    if predicted is None or leads is None:
        return
    # The lead is the predicted label's score minus the true label's. It is infinite if the true pair could not compete.
    wrong = np.flatnonzero((leads > 0) & np.isfinite(leads))
    for place in wrong[np.argsort(-leads[wrong], kind="stable")[:_COUNT]]:
        attr, obj = labels.names_of(predicted[place])
        guess = {"predicted_attr": storable(attr) if TASKS[task].predicts_pairs else None}
        guess["predicted_obj"] = storable(obj)
        for picture in _picture(dataset, labels.rows("test")[place], cache):
            yield picture | guess | {"outcomes": file, "lead": float(leads[place])}


def picture_of(dataset: Dataset, row: int, cache: Cache) -> bytes | None:
    """Return an image's thumbnail as a JPEG file, or None if the image cannot be read."""
    if (found := dataset.image(row)) is None:
        return None
    try:
        return cache.thumbnail(found[0], lambda: thumbnail(found[1]()))
    except (BadImageError, InputError, OSError):
        return None


def _picture(dataset: Dataset, row: int, cache: Cache) -> Iterator[dict[str, Any]]:
    """Yield the row of `pictures.parquet` for one image, or nothing if the image cannot be read."""
    if jpeg := picture_of(dataset, row, cache):
        attr, obj = dataset.labels.names_of(dataset.labels.pairs[row])
        names = {"image": dataset.manifest.images[row], "attr": attr, "obj": obj}
        yield {"dataset": dataset.name, "jpeg": jpeg} | {key: storable(name) for key, name in names.items()}
