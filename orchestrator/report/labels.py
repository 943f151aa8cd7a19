"""Builds the words that name scores in tables, summaries and figures."""

from collections.abc import Sequence
from typing import Any

from orchestrator.planning.wording import cell_words, setting_words, shown_settings, telling_apart
from orchestrator.runs.files import SCHEMA
from orchestrator.runs.group_labels import GROUP_LABELS, group_label_words
from orchestrator.runs.scores import Score
from tasks.study.axes import AXES, TUNABLE
from tasks.study.settings import is_zero_shot

PLACE = ("dataset", "task", "world")  # scores are ranked against each other only if they agree on these


def described(scores: Sequence[Score], *, with_remark: bool = True) -> tuple[list[str], dict[Score, list[str]]]:
    """Return the label columns' headings, and each score's labels: its model, distinguishing settings and method."""
    settings = {score: shown_settings(score.about) for score in scores}
    axes = telling_apart([shown for shown in settings.values() if not is_zero_shot(shown)])
    labels = {score: [shown["model"], *(cell_words(shown, axis) for axis in axes)] for score, shown in settings.items()}
    headings = ["model", *axes]
    if len({score.key(["prompts"]) for score in scores if score["prompts"]}) > 1:
        headings.append("prompts")
        for score, words in labels.items():
            words.append(f"prompts of {score['experiment']}" if score["prompts"] else "")
    if any(score["method"] for score in scores):
        headings.append("method")
        labels = {score: [*words, score["method"]] for score, words in labels.items()}
    if with_remark and any(score[GROUP_LABELS] for score in scores):
        headings.append("labels")
        labels = {score: [*words, labels_remark(score)] for score, words in labels.items()}
    return headings, labels


def labels_remark(score: Score) -> str:
    """Say in parentheses where a score of `robustness` used group labels. Other tasks get no words."""
    return f"({group_label_words(score[GROUP_LABELS])})" if score[GROUP_LABELS] else ""


def without_defaults(score: Score, labels: Sequence[str]) -> list[str]:
    """Return a score's labels from `described`, with each number that is a default left blank."""
    usual = [setting_words(name, AXES[name].default_in(score.about)) for name in TUNABLE]
    return ["" if word in usual else word for word in labels]


def phrases(scores: Sequence[Score]) -> dict[Score, str]:
    """Return a one-line name for each score."""
    labels = described(scores)[1]
    return {score: " ".join(filter(None, without_defaults(score, words))) for score, words in labels.items()}


def place_of(dataset: str, task: str, world: str | None) -> str:
    """Return a phrase for a dataset, task and world, such as `mit-states, open world`."""
    return f"{dataset}, {f'{world} world' if world else task}"


def record_of(score: Score, metric: str) -> dict[str, Any]:
    """Return one metric of a score as a row of `metrics.parquet`, plus its spread over seeds and its status."""
    known = {**score.about, **score.used, "metric": metric}
    known |= found._asdict() if (found := score.metrics.get(metric)) else {}
    return {name: known.get(name) for name in SCHEMA} | {"spread": score.spread.get(metric), "status": score.state}
