"""Builds the parts of a report that describe the run itself: what was run, what failed, and what to bear in mind."""

from collections import Counter
from collections.abc import Sequence

from orchestrator.report.document import Point, Section
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, first_splits, grouped
from tasks.errors import counted

_BRIEF_DETAILS = 3


def status_line(run: Run) -> str:
    """Say how many cells the run has, and how many of them failed or are pending."""
    lacking = {cell["cell"]: cell["status"] for cell in run.record["cells"] if cell["status"] in ("failed", "pending")}
    parts = [counted(len({cell["cell"] for cell in run.record["cells"]}), "cell")]
    parts += [f"{count:,} {status}" for status, count in Counter(lacking.values()).items()]
    ending = {"running": " (not finished)", "interrupted": " (interrupted)"}.get(run.record["status"], "")
    return ", ".join(parts) + ending


def what_was_run(run: Run, scores: Sequence[Score]) -> Section:
    """Return the section with the sweep's description, the models and methods that ran, and the test images."""
    points = [Point(line) for line in run.record["sweep"]["description"].splitlines() if line.strip()]
    for (dataset,), members in grouped([score for score in scores if score.state != "pending"], ["dataset"]).items():
        models = ", ".join(dict.fromkeys(score["model"] for score in members))
        methods = {score["method"] for score in members} - {None}
        what = f"{counted(len(methods), 'method')} with {models}" if methods else f"An analysis of {models}"
        sizes = filter(None, (_test_size(first) for first, *_ in grouped(members, ["model"]).values()))
        points.append(Point(f"{what} on {dataset}", list(dict.fromkeys(sizes))))
    return Section("What was run", points, summary=True)


def _test_size(score: Score) -> str | None:
    """Count the test images of a score and their pairs, or return None if the run's folder does not have them."""
    (first,) = first_splits([score])
    if (tested := first.run.test_images(first["model"], first["dataset"], first["split_seed"])) is None:
        return None
    images, pairs = tested[0], tested[0].unique(["attr", "obj"])
    seen = int(pairs["seen"].sum())
    size = f"{counted(len(images), 'test image')} of {seen:,} seen and {counted(len(pairs) - seen, 'unseen pair')}"
    if score.task.has_worst_group:
        size = f"{counted(len(images), 'test image')} in {counted(len(pairs), 'group')}"
    return f"{size}, in the first of {len(score.splits)} splits" if score.splits else size


def failures(run: Run) -> Section:
    """Return the section that lists the cells that failed, grouped by their error."""
    labels: dict[str, list[str]] = {}
    for failure in run.record["failures"]:
        labels.setdefault(failure["error"], []).append(failure["label"])
    messages = [
        f"failed: {cells[0]}{f' and {len(cells) - 1:,} more' if len(cells) > 1 else ''}: {error}"
        for error, cells in labels.items()
    ]
    return Section("Failures", [_point(message, None) for message in messages], summary=True)


def notices(run: Run, *, brief: bool) -> Section:
    """Return the section that repeats what the sweep said of its data and its machines."""
    most = _BRIEF_DETAILS if brief else None
    return Section("Notices", [_point(message, most) for message in run.record["warnings"]], summary=True)


def _point(message: str, most_details: int | None) -> Point:
    first, *details = (line.strip() for line in message.split("\n"))
    shown = details[:most_details]
    return Point(first, shown if shown == details else [*shown, "..."])
