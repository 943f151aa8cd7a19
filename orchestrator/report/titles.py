"""The names under which a table for publication shows axes, their values and metrics."""

from collections.abc import Collection

from orchestrator.planning.wording import option_word
from orchestrator.runs.group_labels import GROUP_LABELS, group_label_words
from orchestrator.runs.scores import Score
from tasks.datasets.published import BENCHMARKS
from tasks.study.axes import AXES
from tasks.study.methods import method_entry
from tasks.study.settings import has_given_scores, is_zero_shot

_METRICS = {
    "seen": "Seen",
    "unseen": "Unseen",
    "hm": "HM",
    "auc": "AUC",
    "hm_field": "HM (field)",
    "auc_field": "AUC (field)",
    "hm_exact": "HM (exact)",
    "auc_exact": "AUC (exact)",
    "hm_val": "HM (val)",
    "pair_acc": "Pair",
    "attr_acc": "Attribute",
    "obj_acc": "Object",
    "avg_acc": "Average",
    "weighted_acc": "Weighted",
    "mean_group_acc": "Mean of groups",
    "worst_group_acc": "Worst group",
    "gap": "Gap",
}


def metric_title(metric: str) -> str:
    """Return a metric's name, such as `HM (exact)@3` for `hm_exact@3`."""
    name, at, k = metric.partition("@")
    return _METRICS.get(name, name) + at + k


def axis_title(axis: str) -> str:
    """Return the heading of a column of labels."""
    return axis.replace("_", " ").capitalize()


def value_title(score: Score, axis: str, *, headed: bool, beside: Collection[str] = ()) -> str:
    """Return the name of a score's value of an axis. It names the axis too, unless a heading does (`headed`).

    Given scores have one name, which stands as their method's if that is among the axes `beside` this one.
    """
    if has_given_scores(score.about) and axis == "method":
        return value_title(score, "model", headed=headed)
    if has_given_scores(score.about) and (axis in AXES or (axis == "model" and "method" in beside)):
        return "-"
    word = option_word(score.about, axis)
    if axis in ("model", "dataset", "method"):
        known = BENCHMARKS[word].title if axis == "dataset" and word in BENCHMARKS else ""
        known = method_entry(score["method"]).title if axis == "method" else known
        return score.run.record["sweep"][f"{axis}s"].get(word, {}).get("display_name") or known or word or "-"
    if not word:
        return "Zero-shot" if axis in AXES and is_zero_shot(score.about) else "-"
    if axis == GROUP_LABELS and not headed:
        return group_label_words(word)
    if axis in ("experiment", "run") or ":" in word:  # these are the user's own names
        return word
    if word == "afr":
        return "AFR"
    if axis == "whitening":
        return "Not whitened" if word == "none" else "Whitened"
    if axis == "world" and not headed:
        return f"{word.capitalize()} world"
    is_plain = headed or axis in ("task", "geometry", "weighting", "features")
    return axis_title(word if is_plain else f"{axis} {word}")
