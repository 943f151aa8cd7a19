"""Builds a report's tables of results, with models down and methods across as in the paper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from orchestrator.report.document import SIGNIFICANT, Section, Table
from orchestrator.report.names import LABEL_HEADINGS, Label, labels_of, shared_settings
from orchestrator.report.paper import paper_tables
from orchestrator.report.pivot import Digits, frame_of, number_of, pivot
from orchestrator.report.verdicts import marks, winner
from orchestrator.runs.files import KEY
from orchestrator.runs.scores import PLACE, Score, grouped, metrics_of
from tasks.study.methods import GIVEN
from tasks.study.settings import is_zero_shot

_NOTES = {
    "hm_exact": (
        "hm is in the paper's calibration, and hm_exact is of the whole curve: compare methods by hm_exact. Beside the "
        "figures of other papers, set the metrics that end in _field."
    ),
    "mi_obj_attr": (
        "mi_obj_attr depends on which pairs are seen, not on the model. The other two mi values saturate, at 10.36 "
        "a component, when there are fewer seen pairs than dimensions."
    ),
}


def results(planned: Sequence[Score], shown: Sequence[Score], asked: Sequence[str], digits: Digits) -> Section:
    """Return the tables of the `shown` scores, with the metrics that `--metric` has `asked` for.

    The paper's tables that the `planned` scores cover come first, then each experiment with a score that they lack.
    """
    chosen = list(paper_tables(planned, shown))
    covered = {score.key(KEY) for _, scores, _ in chosen for score in scores}
    for (experiment, *_), scores in grouped(shown, ("experiment", *PLACE)).items():
        metrics = shown_metrics(scores, asked)
        if metrics and any(score.key(KEY) not in covered for score in scores):
            chosen.append((experiment, scores, metrics))
    notes = [SIGNIFICANT, *(note for metric, note in _NOTES.items() if any(metric in each for *_, each in chosen))]
    if any(score.repeats for score in shown):
        notes.append("A number with ± is the mean and standard deviation over the splits or, on one, over the seeds.")
    return Section("Results", tables=[_table(*each, digits) for each in chosen], notes=notes)


def shown_metrics(scores: Sequence[Score], asked: Sequence[str]) -> list[str]:
    """Return the `asked` metrics that the scores of one task have, or else the usual ones."""
    known = metrics_of(scores)
    usual = [*(scores[0].task.shown or known or ["variance"]), *(m for m in known if m.startswith("hm_exact@"))]
    if "all" in asked:
        return list(dict.fromkeys([*usual, *known]))
    return [metric for metric in dict.fromkeys(asked) if metric in known] if asked and known else usual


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


def _table(name: str, scores: Sequence[Score], metrics: Sequence[str], digits: Digits) -> Table:
    """Return one table. Scores compete for marks within their row or, if there is only one method, their model."""
    places = list(placed(scores))
    by_row = len({label.method_name for label, _ in places}) > 1
    contests: dict[tuple[str, ...], list[tuple[Label, Score]]] = {}
    for label, score in places:
        contests.setdefault(label[: 2 if by_row else 1], []).append((label, score))
    overall = {metric: winner(scores, metric) for metric in metrics}
    numbers, records = [], {}
    for members in contests.values():
        won = {metric: marks([score for _, score in members], metric) for metric in metrics}
        for (label, score), metric in product(members, metrics):
            mark = "overall" if score is overall[metric] else won[metric].get(score, "")
            records[score, metric] = number_of(score, metric) | {"mark": mark}
            column = f"{GIVEN} {label.method_name}".strip() if score["method"] == GIVEN else label.method_name
            numbers.append(records[score, metric] | label._asdict() | {"method_name": column})
    rows = {axis: LABEL_HEADINGS[axis] for axis in ("model_name", "settings")}
    table = pivot(frame_of(numbers), rows, ["metric", "method_name"], digits)
    title = f"{name} on {scores[0].titles['dataset']}"
    return replace(table, title=title, about=shared_settings(scores), records=list(records.values()))
