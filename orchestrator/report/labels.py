"""Naming scores."""

from collections.abc import Sequence
from typing import Any

from orchestrator.planning.wording import setting_words, shown_settings, telling_apart
from orchestrator.runs.folder import SCHEMA
from orchestrator.runs.scores import Score
from tasks.study.axes import AXES, TUNABLE
from tasks.study.settings import is_zero_shot

PLACE = ("dataset", "task", "world")  # where scores compete


def described(scores: Sequence[Score]) -> tuple[list[str], dict[Score, list[str]]]:
    """Headings, and each score's words under them: its model, the settings that tell it apart, and its method."""
    settings = {score: shown_settings(score.about) for score in scores}
    axes = telling_apart([own for own in settings.values() if not is_zero_shot(own)])
    method = ["method"] if any(score["method"] for score in scores) else []
    return ["model", *axes, *method], {
        score: [own["model"], *(setting_words(axis, own[axis]) for axis in axes), *score.key(method)]
        for score, own in settings.items()
    }


def phrases(scores: Sequence[Score]) -> dict[Score, str]:
    """The same words in one piece, without the numbers that are defaults."""

    def phrase(score: Score, words: Sequence[str]) -> str:
        usual = [setting_words(name, AXES[name].default_in(score.about)) for name in TUNABLE]
        return " ".join(word for word in words if word and word not in usual)

    return {score: phrase(score, words) for score, words in described(scores)[1].items()}


def place_of(dataset: str, task: str, world: str | None) -> str:
    """A `PLACE` in words."""
    return f"{dataset}, {f'{world} world' if world else task}"


def record_of(score: Score, metric: str) -> dict[str, Any]:
    """The columns of `metrics.parquet` for one number, and whether it exists."""
    known = {**score.about, **score.used, "metric": metric}
    known |= found._asdict() if (found := score.metrics.get(metric)) else {}
    return {name: known.get(name) for name in SCHEMA} | {"spread": score.spread.get(metric), "status": score.state}
