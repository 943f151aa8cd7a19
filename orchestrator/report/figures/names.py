"""The names that figures show: those from the literature, and the `display_name`s of the sweep file."""

from collections.abc import Sequence

from orchestrator.escaping import inert
from orchestrator.report.grid import Grid, Row
from orchestrator.report.labels import described, labels_remark, place_of, without_defaults
from orchestrator.report.titles import value_title
from orchestrator.runs.scores import Score
from tasks.study.settings import has_given_scores


def name_of(score: Score, axis: str) -> str:
    """Return the name of a score's model, dataset or method."""
    return inert(value_title(score, axis, headed=True))


def method_name(score: Score) -> str:
    """Return the name of a score's method, and in `robustness` where it used group labels."""
    return f"{name_of(score, 'method')} {labels_remark(score)}".rstrip()


def row_name(row: Row, axes: Sequence[str]) -> str:
    """Return the name of a row's model, followed by its values of some axes."""
    return " ".join(filter(None, [name_of(next(iter(row.scores.values())), "model"), *row.labels(axes)[1:]]))


def grid_name(grid: Grid) -> str:
    return f"{grid.name} on {name_of(grid.scores[0], 'dataset')} ({grid.about()})"


def place_name(score: Score) -> str:
    return place_of(name_of(score, "dataset"), score["task"], score["world"])


def score_names(scores: Sequence[Score], *, with_method: bool = True) -> dict[Score, str]:
    """Return a one-line name for each score, as `phrases` does."""
    (headings, labels), names = described(scores), {}
    for score, words in labels.items():
        named = dict(zip(headings, without_defaults(score, words), strict=True)) | {"model": name_of(score, "model")}
        has_method = with_method and score["method"] and not has_given_scores(score.about)
        named["method"] = name_of(score, "method") if has_method else ""
        names[score] = " ".join(word for key, word in named.items() if word and (with_method or key != "labels"))
    return names
