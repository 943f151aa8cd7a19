"""Saying whether a result of `robustness` used group labels, which are the images' attributes.

Results that differ in this answer different questions, so every table and figure shows it.
"""

from orchestrator.runs.record import RunRecord
from tasks.study.axis import Values
from tasks.study.methods import method_entry
from tasks.study.settings import has_given_scores, is_zero_shot
from tasks.study.tasks import TASKS
from tasks.study.weightings import WEIGHTINGS

GROUP_LABELS = "group_labels"  # the name of the column


def group_labels(record: RunRecord, result: Values) -> str | None:
    """Return where a result used group labels: `none`, `training`, `choosing`, or `training and choosing`.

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
