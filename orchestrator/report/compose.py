"""Decides which sections a report has, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.planning.wording import setting_words
from orchestrator.report.against_paper import against_paper
from orchestrator.report.against_run import against_run
from orchestrator.report.claims import claims
from orchestrator.report.document import Digits, Document, Point, Section
from orchestrator.report.grid import grids
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.report.over_splits import over_splits
from orchestrator.report.overview import failures, notices, status_line, what_was_run
from orchestrator.report.paper import paper_grids
from orchestrator.report.ranking import rankings
from orchestrator.report.tables import NOTES, grid_table, metric_groups
from orchestrator.report.winners import winners
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, distinct, grouped, metrics_of, require_metrics, scores_of
from tasks.errors import InputError


@dataclass(frozen=True)
class View:
    """The options of `orch report` that decide what is shown.

    Attributes:
        only: The filters, as `KEY=A,B`.
        metrics: The metrics to show. If there are none, each task's usual ones are shown.
        against: Another run, `paper`, or None.
        digits: How numbers are written.
        intervals: Whether tables show the 95% intervals.
        brief: Whether to give only the answer, unless `metrics` or `against` asks for more.
    """

    only: Sequence[str]
    metrics: Sequence[str]
    against: Run | str | None
    digits: Digits
    intervals: bool
    brief: bool = True


def compose(run: Run, shown: Sequence[Score], view: View) -> Document:
    """Build the report on the `shown` scores, which are those that pass the view's filters.

    Raises:
        InputError: If there are none, or if the view names a metric that they do not have.
    """
    if not shown:
        raise InputError("the run has no cells. Run its sweep again.")
    require_metrics(view.metrics, metrics_of(shown) or view.metrics)
    digits, closing = view.digits, ""
    if isinstance(view.against, Run):
        sections = [notices(run, brief=False), *against_run(shown, view.against, view.metrics, digits)]
    elif view.against:
        sections = [notices(run, brief=False), *against_paper(shown, view.metrics, digits)]
    elif view.brief and not view.metrics and any(score.headline for score in shown):
        sections = [what_was_run(run, shown), rankings(shown, digits, whole=bool(view.only)), winners(shown, digits)]
        sections.append(notices(run, brief=True))
        closing = "Add --full for every result, the chosen settings and the paper's claims."
    else:
        sections = [what_was_run(run, shown), winners(shown, digits), notices(run, brief=False)]
        sections += [rankings(shown, digits, whole=False), over_splits(shown, digits), claims(shown)]
        sections += [_results(scores_of(run) if view.only else shown, shown, view), _choices(shown)]
    sections = [section for section in (failures(run), *sections) if section.points or section.tables]
    return Document(run.record["name"], status_line(run), sections, view.intervals, closing)


def _results(planned: Sequence[Score], shown: Sequence[Score], view: View) -> Section:
    """Return the result tables: the paper's tables if the run has them, then each grid with scores that they lack."""
    by_experiment = view.metrics or any(option.startswith("experiment") for option in view.only)
    chosen = [] if by_experiment else list(paper_grids(planned, shown))
    covered = {score.identity for grid, _ in chosen for score in grid.scores}
    for grid in grids(shown):
        if any(score.identity not in covered for score in grid.scores):
            chosen += [(grid, metrics) for metrics in metric_groups(grid.scores, view.metrics)]
    notes = [note for metric, note in NOTES.items() if any(metric in metrics for _, metrics in chosen)]
    if any(score.splits for score in shown):
        notes.append("A number with ± is the mean over the repeated splits, with its standard deviation.")
    if any(score.seeds and not score.splits for score in shown):
        notes.append("A few-shot number is the mean over seeds, with its standard deviation.")
    return Section("Results", tables=[grid_table(*each, view.digits) for each in chosen], notes=notes)


def _choices(scores: Sequence[Score]) -> Section:
    """Return the section that lists the settings that were chosen on validation data."""
    points = []
    for place, members in grouped(distinct(scores), PLACE).items():
        lines = [f"{name}: {words}" for score, name in phrases(members).items() if (words := _chosen_words(score))]
        if lines:
            points.append(Point(place_of(*place), lines))
    return Section("Chosen without the test images", points)


def _chosen_words(score: Score) -> str:
    """Name the values that were chosen for a score. With repeated splits, each split's value is given in turn."""
    chosen = [split.chosen for split in score.splits.values()] or [score.chosen]
    return ", ".join(
        " / ".join([setting_words(name, first), *(f"{later[name]:g}" for later in chosen[1:] if name in later)])
        for name, first in chosen[0].items()
    )
