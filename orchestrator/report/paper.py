"""Loads the paper's published numbers, and matches a run's scores to them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import polars as pl

from orchestrator import bundled
from orchestrator.runs.files import KEY
from orchestrator.runs.scores import PLACE, Score, distinct, grouped
from orchestrator.sweepfile.load import load_sweep
from orchestrator.sweepfile.schema import Sweep
from tasks.study.axes import AXES, TUNABLE
from tasks.study.methods import method_entry

TITLES = {
    1: "recognition",
    2: "whitening",
    3: "robustness",
    4: "DINOv2's geometry",
    5: "separation of primitives",
    6: "weighting",
    7: "object and attribute accuracy",
    8: "seen and pair accuracy",
}
_TASKS = {3: "robustness", 5: "analysis"}
_SETTINGS = ("geometry", "weighting", "whitening", "method")
_WEIGHTS = ("encoder", "name", "pretrained", "checkpoint", "pooling", "projection", "text_pretrained")
_OTHER_DATA = ("resplit", "train_from", "min_per_pair", "max_per_pair", "where")  # a dataset's keys that change it

Key = tuple[Any, ...]  # identifies a result in the paper: its task, dataset and model, then its `_SETTINGS`


class PublishedNumber(NamedTuple):
    """One published number from a table of the paper (not a plot)."""

    table: int
    key: Key
    metric: str
    value: float


@cache
def published_numbers() -> list[PublishedNumber]:
    """Return every number of the paper's eight tables."""
    rows = pl.read_csv((bundled.FOLDER / "published.csv").read_bytes())
    return [
        PublishedNumber(table, (_TASKS.get(table, "czsl"), *key), metric, value)
        for table, *key, metric, value in rows.select("table", "dataset", "model", *_SETTINGS, "metric", "value").rows()
    ]


def is_exchanged(number: PublishedNumber) -> bool:
    """Return whether a number is in one of the two columns that Table 2 seems to exchange. See `docs/paper.md`."""
    *_, whitening, method = number.key
    return (number.table, number.metric, whitening) == (2, "hm", "paper") and method in ("gde_pair", "int_prim")


@cache
def paper_sweep() -> Sweep:
    """Return the bundled sweep that defines the authors' models and prompts."""
    return load_sweep(bundled.FOLDER / "paper.yaml", ())


def named_weights(score: Score) -> str | None:
    """Return the name of the paper's model that has the same published weights as a score's model, or None."""
    weights, models = [score.entry("model").get(key) for key in _WEIGHTS], paper_sweep().models
    return next((name for name in models if weights == [getattr(models[name], key, None) for key in _WEIGHTS]), None)


def is_beyond(score: Score) -> bool:
    """Return whether a score uses a method or an axis that the paper does not have."""
    further_axes = [axis for axis in AXES.values() if not axis.in_paper and axis.is_used(score[axis.name])]
    return bool(further_axes) or not method_entry(score["method"]).in_paper


def key_of(score: Score) -> Key | None:
    """Return the key under which the paper would list a score, or None if its settings are not the paper's.

    The base point is ignored. The weights of a plug-in, or of a model that is read from a file, cannot be identified,
    so such a model is matched by its name in the sweep.
    """
    spec = score.entry("model")
    local = ":" in spec["encoder"] or any(str(spec.get(key)).startswith("/") for key in (*_WEIGHTS, "path"))
    if is_beyond(score) or score["world"] == "closed" or score["tuned"]:
        return None
    if any(score.entry("dataset").get(key) for key in _OTHER_DATA):
        return None
    numbers = {name: AXES[name].default_in(score.about) for name in TUNABLE}
    if score["geometry"] == "euclidean":  # the paper whitens there without shrinkage
        numbers["shrinkage"] = 0
    if any(score[name] not in (None, number) for name, number in numbers.items()):
        return None
    model = score["model"] if local else named_weights(score)
    return (score["task"], score.data["benchmark"] or score["dataset"], model, *score.key(_SETTINGS))


def matches(scores: Sequence[Score]) -> dict[Key, list[Score]]:
    """Return the scores that match each published key, with those that use the default base point first."""
    published, found = {target.key for target in published_numbers()}, dict[Key, list[Score]]()
    for score in sorted(distinct(scores), key=lambda score: score["base_point"] not in (None, "weighted")):
        if (key := key_of(score)) and key in published:
            found.setdefault(key, []).append(score)
    return found


def paper_tables(planned: Sequence[Score], shown: Sequence[Score]) -> Iterator[tuple[str, list[Score], list[str]]]:
    """Yield the name, the `shown` scores and the metrics of each table that `planned` covers, a dataset at a time."""
    found, admitted = matches(planned), {score.key(KEY) for score in shown}
    for number, title in TITLES.items():
        targets = [target for target in published_numbers() if target.table == number]
        if all(target.key in found for target in targets):
            scores = dict.fromkeys(found[target.key][0] for target in targets)
            for part in grouped((score for score in scores if score.key(KEY) in admitted), PLACE).values():
                yield f"Table {number}: {title}", part, list(dict.fromkeys(target.metric for target in targets))
