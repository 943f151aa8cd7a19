"""Decides which sections a report has, and writes those that describe the run and tabulate its results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from orchestrator.report.comparisons import against_mine, against_paper, against_run
from orchestrator.report.document import SIGNIFICANT, Digits, Document, Point, Section, Table, number_of, pivot
from orchestrator.report.names import labels_of, place_name, placed, shared_settings, shown_metrics, written
from orchestrator.report.paper import claims, paper_tables
from orchestrator.report.verdicts import best_results, marks, what_won, winner
from orchestrator.runs.files import KEY, Run
from orchestrator.runs.scores import PLACE, Score, distinct, grouped, metrics_of, scores_of
from tasks.errors import InputError, counted
from tasks.study.methods import GIVEN

_BRIEF_DETAILS = 3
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


def compose(
    run: Run,
    shown: Sequence[Score],
    digits: Digits,
    *,
    only: Sequence[str],
    metrics: Sequence[str],
    against: Run | str | None,
    mine: str | None,
    brief: bool,
) -> Document:
    """Build the report on the `shown` scores, which pass the filters `only`. The keywords are `orch report`'s options.

    A `brief` report gives only the answer, unless another option asks for more.

    Raises:
        InputError: If there are no scores, or if an option names something that they do not have.
    """
    if not shown:
        raise InputError("the run has no cells. Run its sweep again.")
    metrics_of(shown, metrics)
    is_brief = brief and not (metrics or mine or against) and any(score.headline for score in shown)
    warnings = [_point(message, _BRIEF_DETAILS if is_brief else None) for message in run.record["warnings"]]
    closing, notices = "", Section("Notices", warnings, summary=True)
    if mine:
        sections = [against_mine(shown, mine, metrics, digits), notices]
    elif isinstance(against, Run):
        sections = [*against_run(shown, against, metrics, digits), notices]
    elif against:
        sections = [*against_paper(shown, metrics, digits), notices]
    elif is_brief:
        sections = [_what_was_run(run, shown), best_results(shown, digits, whole=bool(only))]
        sections += [what_won(shown, digits), notices]
        closing = "Add --full for every result, the chosen settings and the paper's claims."
    else:
        by_experiment = metrics or any(option.startswith("experiment") for option in only)
        planned = [] if by_experiment else scores_of(run) if only else shown
        sections = [what_won(shown, digits), best_results(shown, digits, whole=True), _what_was_run(run, shown)]
        sections += [notices, claims(shown), _results(planned, shown, metrics, digits), _choices(shown)]
    sections = [section for section in (_failures(run), *sections) if section.points or section.tables]
    return Document(run.record["name"], _status(run), sections, closing=closing)


def _status(run: Run) -> str:
    """Say how many cells the run has, and how many of them failed or are pending."""
    cells = run.record["cells"]
    lacking = Counter({c["cell"]: c["status"] for c in cells if c["status"] in ("failed", "pending")}.values())
    parts = [counted(len({cell["cell"] for cell in cells}), "cell"), *(f"{n:,} {word}" for word, n in lacking.items())]
    ending = {"running": " (not finished)", "interrupted": " (interrupted)"}.get(run.record["status"], "")
    return ", ".join(parts) + ending


def _what_was_run(run: Run, scores: Sequence[Score]) -> Section:
    """Return the section with the sweep's description, the models and methods that ran, and the test images."""
    points = [Point(line) for line in run.record["sweep"]["description"].splitlines() if line.strip()]
    for members in grouped([score for score in scores if score.state != "pending"], ["dataset"]).values():
        models = {score.titles["model"]: score for score, *_ in grouped(members, ["model"]).values()}
        methods = {score["method"] for score in members} - {None}
        what = f"{counted(len(methods), 'method')} with" if methods else "An analysis of"
        sizes = dict.fromkeys(filter(None, map(_test_size, models.values())))
        points.append(Point(f"{what} {', '.join(models)} on {members[0].titles['dataset']}", list(sizes)))
    return Section("What was run", points, summary=True)


def _test_size(score: Score) -> str:
    """Count the test images of a score and their pairs. There are no words if the run's folder lacks them."""
    images, splits = score.images(), len(grouped(score.parts, ["split_seed"]))
    if images.is_empty():
        return ""
    seen = images.unique(["attr", "obj"])["seen"].to_list()
    pairs = f"of {seen.count(True):,} seen and {counted(seen.count(False), 'unseen pair')}"
    size = f"{counted(len(images), 'test image')} "
    size += f"in {counted(len(seen), 'group')}" if score.task.has_worst_group else pairs
    return f"{size}, in the first of {splits} splits" if splits > 1 else size


def _failures(run: Run) -> Section:
    """Return the section that lists the cells that failed, grouped by their error."""
    labels: dict[str, list[str]] = {}
    for failure in run.record["failures"]:
        labels.setdefault(failure["error"], []).append(failure["label"])
    points = [
        _point(f"failed: {first}{f' and {len(others):,} more' if others else ''}: {error}", None)
        for error, (first, *others) in labels.items()
    ]
    return Section("Failures", points, summary=True)


def _point(message: str, most_details: int | None) -> Point:
    first, *details = (line.strip() for line in message.split("\n"))
    shown = details[:most_details]
    return Point(first, shown if shown == details else [*shown, "..."])


def _choices(scores: Sequence[Score]) -> Section:
    """Return the section that lists the settings that were chosen on validation data, for each split and seed."""
    points = []
    for members in grouped(distinct(scores), PLACE).values():
        lines = []
        for score, label in labels_of(members).items():
            chosen = [part.chosen for part in score.parts]
            values = {name: dict.fromkeys(written(each.get(name)) for each in chosen) for name in chosen[0]}
            if values:
                lines.append(f"{label}: " + ", ".join(f"{name} {' or '.join(each)}" for name, each in values.items()))
        if lines:
            points.append(Point(place_name(members[0]), lines))
    return Section("Chosen without the test images", points)


def _results(planned: Sequence[Score], shown: Sequence[Score], asked: Sequence[str], digits: Digits) -> Section:
    """Return the tables of the `shown` scores, with models down and the methods of each `asked` metric across.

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


def _table(name: str, scores: Sequence[Score], metrics: Sequence[str], digits: Digits) -> Table:
    """Return one table. Scores compete for marks within their row or, if there is only one method, their model."""
    places = list(placed(scores))
    by_row = len({label.method_name for label, _ in places}) > 1
    contests = defaultdict(list)
    for label, score in places:
        contests[label[: 2 if by_row else 1]].append((label, score))
    overall = {metric: winner(scores, metric) for metric in metrics}
    numbers, records = [], {}
    for members in contests.values():
        won = {metric: marks([score for _, score in members], metric) for metric in metrics}
        for (label, score), metric in product(members, metrics):
            mark = "overall" if score is overall[metric] else won[metric].get(score, "")
            records[score, metric] = number_of(score, metric) | {"mark": mark}
            column = f"{GIVEN} {label.method_name}".strip() if score["method"] == GIVEN else label.method_name
            numbers.append(records[score, metric] | label._asdict() | {"method_name": column})
    table = pivot(numbers, {"model_name": "model", "settings": "settings"}, ["metric", "method_name"], digits)
    title = f"{name} on {scores[0].titles['dataset']}"
    return replace(table, title=title, about=shared_settings(scores), records=list(records.values()))
