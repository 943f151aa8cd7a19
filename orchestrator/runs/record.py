"""A run's record, which is the content of `run.json`: its types, the software's versions, and uses of group labels."""

import platform
from importlib import metadata
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot check that of Python 3.11

from orchestrator import __version__
from tasks.study.axis import Values
from tasks.study.choices import WEIGHTINGS
from tasks.study.methods import method_entry
from tasks.study.settings import EMBEDDING_VERSION, SHARED_FORMULA_VERSION, has_given_scores, is_zero_shot
from tasks.study.tasks import TASKS

RunStatus = Literal["running", "finished", "failed", "interrupted"]
_PACKAGES = "torch torchvision ray transformers open_clip_torch timm geoopt numpy pillow polars"
GROUP_LABELS = "group_labels"  # the name of the column


class CellRecord(TypedDict):
    """One cell as one experiment asked for it. It also has a key for each axis."""

    experiment: str
    task: str
    model: str
    dataset: str
    cell: str
    tuned: dict[str, list[Any]]
    methods: list[str]
    worlds: list[str]
    prompts: dict[str, Any] | None
    status: Literal["computed", "cached", "kept", "failed", "pending"]
    seconds: float | None
    method_seconds: NotRequired[dict[str, float]]


class SubjectRecord(TypedDict):
    """An entry about one model on one dataset. Its further keys depend on the kind of model."""

    model: str
    dataset: str


class SplitRecord(TypedDict):
    """One split of a dataset. Two results can be compared image by image if their `test_images` hashes are equal."""

    benchmark: str | None
    images: dict[str, int]
    test_images: str
    lacking_attr: int
    drawn_pairs: int
    labels: str


class DataRecord(SubjectRecord, SplitRecord):
    """A dataset as one model used it. With repeated splits, it describes the first, and all by seed under `splits`."""

    splits: NotRequired[dict[str, SplitRecord]]


class WeightsRecord(SubjectRecord):
    """Where a model's vectors of a dataset came from. Stored embeddings have no `precision`."""

    revision: str
    precision: NotRequired[str]


class FailureRecord(TypedDict):
    """Why a cell failed."""

    cell: str
    label: str
    error: str
    traceback: str


class SourceRecord(TypedDict):
    """What made a run: the sweep `file` with its `overrides`, and the `folder` at which its relative paths started.

    `digests` has the hash of each file in the run's folder `source`.
    """

    file: str
    overrides: list[str]
    folder: str
    digests: dict[str, str]


class RunRecord(TypedDict):
    """All that a run records beside its tables."""

    format_version: int
    name: str
    status: RunStatus
    started: str
    sweep: dict[str, Any]
    source: NotRequired[SourceRecord]
    versions: dict[str, str | int | None]
    weights: list[WeightsRecord]
    data: list[DataRecord]
    inputs: list[SubjectRecord]
    code: dict[str, str]
    hardware: dict[str, Any]
    timings: dict[str, Any]
    warnings: list[str]
    skipped: list[dict[str, Any]]
    left_out: list[dict[str, str]]
    cells: list[CellRecord]
    failures: list[FailureRecord]


def versions() -> dict[str, Any]:
    """Return the versions of orch, its formulas, Python and the libraries that affect results, importing none."""
    found: dict[str, Any] = {"orch": __version__, "formulas": SHARED_FORMULA_VERSION, "embedding": EMBEDDING_VERSION}
    found["python"] = platform.python_version()
    for name in _PACKAGES.split():
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def group_labels(record: RunRecord, result: Values) -> str | None:
    """Return where a result used group labels: `none`, `training`, `choosing`, or `training and choosing`.

    Results that differ in this answer different questions, so every table and figure shows it.
    Choosing means that a setting was chosen by the worst group of validation images. A plug-in is handed the labels,
    so it counts as using them. Given scores have `unknown`, and other tasks None.

    Args:
        record: The record of the result's run.
        result: The description of the result's cell, with its `method`.
    """
    if not TASKS[result["task"]].has_worst_group:
        return None
    if has_given_scores(result):
        return "unknown"
    sweep, method = record["sweep"], method_entry(result["method"])
    subject = result["model"], result["dataset"]
    data = next((entry for entry in record["data"] if (entry["model"], entry["dataset"]) == subject), None)
    has_attrs = data is None or data["lacking_attr"] < data["images"]["train"]
    has_val = data is None or bool(data["images"]["val"] and not result["shots"])

    dataset = sweep["datasets"][sweep["datasets"][result["dataset"]].get("train_from") or result["dataset"]]
    draws_by_group = result["shots"] or dataset.get("max_per_pair") or dataset.get("min_per_pair")
    weighs_by_group = result["weighting"] not in WEIGHTINGS or WEIGHTINGS[result["weighting"]].reads_attrs
    reads_images = not is_zero_shot(result) and result["source"] == "images"
    in_training = has_attrs and reads_images and (draws_by_group or weighs_by_group or method.reads_attrs)

    options = sweep["methods"].get(result["method"], {}).get("options", {}).values()
    has_choice = result["tuned"] or any(isinstance(value, dict) and "tune" in value for value in options)
    has_choice = has_choice or any(result.get(axis.name) is None for axis in method.hyperparameters)
    uses = {"training": in_training, "choosing": has_choice and (has_val or has_attrs)}
    return " and ".join(step for step, is_used in uses.items() if is_used) or "none"


def group_label_words(use: str | None) -> str:
    """Return a phrase for a value of `group_labels` that needs no heading."""
    return {None: "", "none": "no group labels", "unknown": "group labels unknown"}.get(use, f"group labels in {use}")
