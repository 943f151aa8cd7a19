"""The words by which tables, summaries and figures name scores, axes and metrics."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from orchestrator.planning.wording import TUNED, option_word
from orchestrator.runs.record import GROUP_LABELS, group_label_words
from orchestrator.runs.scores import PLACE, Score, grouped, metrics_of, settings_of
from tasks.study.axes import AXES
from tasks.study.methods import GIVEN, OPTION, method_entry
from tasks.study.settings import has_given_scores, is_zero_shot

_METRICS = {
    "seen": "Seen",
    "unseen": "Unseen",
    "hm": "HM",
    "auc": "AUC",
    "pair_acc": "Pair",
    "attr_acc": "Attribute",
    "obj_acc": "Object",
    "avg_acc": "Average",
    "weighted_acc": "Weighted",
    "mean_group_acc": "Mean of groups",
    "worst_group_acc": "Worst group",
    "gap": "Gap",
}


class Label(NamedTuple):
    """What tells a score from its rivals. The method's name is followed by the settings that are its own."""

    model_name: str
    settings: str
    method_name: str

    def __str__(self) -> str:
        return " ".join(filter(None, self))


LABEL_HEADINGS = dict(zip(Label._fields, ("model", "settings", "method"), strict=True))


def labels_of(scores: Sequence[Score], without: Collection[str] = ()) -> dict[Score, Label]:
    """Label each score with the settings in which the scores differ, leaving out the axes `without`."""
    axes, labels = [axis for axis in varying_axes(scores) if axis not in without], {}
    for score in scores:
        own = [axis.name for axis in method_entry(score["method"]).hyperparameters]
        own += [axis for axis in axes if axis.startswith(OPTION)]
        method = ["" if score["method"] == GIVEN else score.titles["method"]]
        method += [phrase(score, axis) for axis in axes if axis in own]
        if score[GROUP_LABELS] and GROUP_LABELS not in without:
            method.append(f"({group_label_words(score[GROUP_LABELS])})")
        settings = (phrase(score, axis) for axis in axes if axis not in own)
        labels[score] = Label(score.titles["model"], *(" ".join(filter(None, words)) for words in (settings, method)))
    # Results that still look alike differ in their prompts, or in the values that they were tuned over.
    for last_resort in ("experiment", "cell"):
        keys = {score: (label, score.key([*PLACE, *without])) for score, label in labels.items()}
        counts = Counter(keys.values())
        for score, label in labels.items():
            if counts[keys[score]] > 1:
                labels[score] = label._replace(settings=f"{label.settings} ({score[last_resort]})".lstrip())
    return labels


def placed(scores: Sequence[Score]) -> Iterator[tuple[Label, Score]]:
    """Yield each score with the label of its row and column.

    A zero-shot score stands in every fitted row that has the same points, and has its own only if there is none.
    """
    labels = labels_of(scores)
    for members in grouped(scores, ("model", "geometry", "whitening", "feasibility")).values():
        fitted = dict.fromkeys(labels[score].settings for score in members if not is_zero_shot(score.about))
        for score in members:
            rows = fitted if fitted and is_zero_shot(score.about) else [labels[score].settings]
            yield from ((labels[score]._replace(settings=settings), score) for settings in rows)


def varying_axes(scores: Sequence[Score], implied: Collection[str] = ("geometry", "weighting")) -> list[str]:
    """Return the settings in which the scores differ.

    Those named in `implied` are left out if each model has one geometry, or if each method has its usual weighting.
    """
    is_implied = {
        "geometry": len(grouped(scores, ["model", "geometry"])) == len(grouped(scores, ["model"])),
        "weighting": all(s["weighting"] in (None, method_entry(s["method"]).usual_weighting) for s in scores),
    }
    axes = (axis for axis in settings_of(scores) if axis not in implied or not is_implied[axis])
    return [axis for axis in axes if len({score.word(axis) for score in scores} - {""}) > 1]


def phrase(score: Score, axis: str) -> str:
    """Return words for a score's value of an axis that need no heading. A default number has none."""
    value = TUNED if axis in score["tuned"] else score[axis]
    if axis.startswith(OPTION):
        return "" if value in (None, TUNED) else f"{axis.removeprefix(OPTION)} {score.word(axis)}"
    if not score.word(axis) or (AXES[axis].tunable and value == AXES[axis].default_in(score.about)):
        return ""
    if AXES[axis].no_limit and score.word(axis) == AXES[axis].no_limit:
        return f"{score.word(axis)} {axis}"
    return AXES[axis].spoken(value)


def shared_settings(scores: Sequence[Score]) -> str:
    """Name the world, or else the task, and the settings that are the same in all the scores that have them."""
    words = [world_name(scores[0])]
    for axis in settings_of(scores):
        found = {score.word(axis): score for score in scores if score.word(axis)}
        if len(found) == 1:
            words += [phrase(each, axis) for each in found.values() if each[axis] is not None or axis in each["tuned"]]
    return ", ".join(filter(None, words))


def world_name(score: Score) -> str:
    """Name a score's world or, in a task without worlds, its task."""
    return f"{score['world']} world" if score["world"] else score["task"]


def place_name(score: Score) -> str:
    """Name a score's dataset and world, as in `MIT-States, open world`."""
    return f"{score.titles['dataset']}, {world_name(score)}"


def written(value: Any) -> str:
    """Write the value of a setting."""
    return format(value, "g") if isinstance(value, float) else option_word({"value": value}, "value") or "not set"


def metric_title(metric: str) -> str:
    """Return a metric's name in the literature, such as `HM (exact)@3` for `hm_exact@3`."""
    name, at, k = metric.partition("@")
    base, _, kind = name.rpartition("_")
    is_variant = base in _METRICS and kind in ("field", "exact", "val")
    return (f"{_METRICS[base]} ({kind})" if is_variant else _METRICS.get(name, name)) + at + k


def axis_title(axis: str) -> str:
    """Return the heading of a column of labels. An option keeps its user's spelling."""
    return axis.removeprefix(OPTION) if axis.startswith(OPTION) else axis.replace("_", " ").capitalize()


def value_title(scores: Sequence[Score], axis: str, *, headed: bool) -> str:
    """Return the name of the value of an axis that the scores share. It names the axis too, unless a heading does."""
    first, word = scores[0], scores[0].word(axis)
    if axis in first.titles:
        return first.titles["model" if first[axis] == GIVEN and axis == "method" else axis] or "-"
    if not word:
        is_unfitted = all(is_zero_shot(score.about) and not has_given_scores(score.about) for score in scores)
        return "Zero-shot" if is_unfitted and axis in AXES else "-"
    if axis in ("experiment", "run") or ":" in word or (headed and axis.startswith(OPTION)):  # the user's own words
        return word
    if axis == "whitening":
        return "Not whitened" if word == "none" else "Whitened"
    if word == "afr":
        return "AFR"
    if headed or axis in ("task", "geometry", "weighting", "features"):
        return axis_title(word)
    named = {GROUP_LABELS: group_label_words(word), "world": f"{word.capitalize()} world"}
    return named.get(axis, f"{axis_title(axis)} {word}")


def shown_metrics(scores: Sequence[Score], asked: Sequence[str]) -> list[str]:
    """Return the `asked` metrics that the scores of one task have, or else the usual ones."""
    known = metrics_of(scores)
    usual = [*(scores[0].task.shown or known or ["variance"]), *(m for m in known if m.startswith("hm_exact@"))]
    if "all" in asked:
        return list(dict.fromkeys([*usual, *known]))
    return [metric for metric in dict.fromkeys(asked) if metric in known] if asked and known else usual
