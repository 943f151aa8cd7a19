"""Draws a heat map of the accuracy of each dataset's best result, by attribute and object."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.patches import Rectangle

from orchestrator.report.figures.drawing import Drawing, column_width, panels, wrapped
from orchestrator.report.figures.names import place_name, score_names
from orchestrator.report.labels import PLACE
from orchestrator.runs.folder import Run
from orchestrator.runs.groups import Groups
from orchestrator.runs.scores import Score, leaders
from tasks.metrics.bootstrap import Flags, Floats
from tasks.study.tasks import TASKS

_MOST_CONCEPTS = 40  # the most attributes, and the most objects, that a map shows
_MOST_WRITTEN = 16  # a map with more rows or columns than this has no numbers written in it
_WIDEST, _MARGINS, _NAME_INCHES, _NUMBER_INCHES = 100.0, 1.4, 0.15, 0.25  # the last two are the least a column needs


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    for (dataset, task, world), order in leaders((score for score in scores if score.outcomes), PLACE).items():
        best, of_pairs = order[0], TASKS[task].predicts_pairs
        found = run.test_images(best["model"], dataset, best["split_seed"])
        if found is None or (groups := Groups(*found).accuracies(run, str(best.outcomes), task)) is None:
            continue
        pairs, names = groups.filter(kind="pair"), found[1:]
        calibrated = not pairs["calibrated_accuracy"].has_nulls()
        places = tuple(
            pairs[k].replace_strict(n, range(len(n))).to_numpy() for k, n in zip(("attr", "obj"), names, strict=True)
        )
        sizes, unseen = np.zeros((2, *map(len, names)))
        accuracy = np.full_like(sizes, np.nan)
        sizes[places], unseen[places] = pairs["count"], ~pairs["seen"]
        accuracy[places] = pairs["calibrated_accuracy" if calibrated else "accuracy"]
        most = {1: _MOST_CONCEPTS, 0: min(_MOST_CONCEPTS, _room(_NAME_INCHES))}
        kept = [np.sort(np.argsort(-sizes.sum(axis), kind="stable")[: most[axis]]) for axis in (1, 0)]
        part = np.ix_(*kept)

        title = f"{'Pair' if of_pairs else 'Object'} accuracy on {place_name(best)}: "
        title += score_names(order)[best]
        if best["split_seed"] is not None:
            title += f", split {best['split_seed']}"
        if of_pairs:
            title += ", calibrated on val" if calibrated else ", with no bias"
        if unseen.any():
            title += ". Unseen pairs are framed"
        attrs, objs = (
            [wrapped(concepts[n], 24) for n in numbers] for concepts, numbers in zip(names, kept, strict=True)
        )
        drawing = _heat_map(f"accuracy-{dataset}-{world or task}", title, accuracy[part], unseen[part] > 0, attrs, objs)
        for label, noun, shown, count in zip(
            ("ylabel", "xlabel"), ("attributes", "objects"), kept, sizes.shape, strict=True
        ):
            if len(shown) < count:
                drawing.figure.axes[0].set(**{label: f"the {len(shown)} commonest of {count} {noun}"})
        yield drawing


def _room(inches: float) -> int:
    """Return how many columns of this width fit across a map."""
    return max(int(((column_width.get() or _WIDEST) - _MARGINS) / inches), 2)


def _heat_map(name: str, title: str, accuracy: Floats, unseen: Flags, attrs: list[str], objs: list[str]) -> Drawing:
    """Draw one heat map. `accuracy` (in percent) and the mask `unseen` have the shape (attributes, objects)."""
    step = 0.5 if (written := max(accuracy.shape) <= _MOST_WRITTEN and len(objs) <= _room(_NUMBER_INCHES)) else 0.2
    drawing, (panel,) = panels(name, title, 1, size=(3 + step * len(objs), 1.3 + step * len(attrs)))
    picture = panel.imshow(accuracy, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    panel.set_facecolor("#d9d9d9")
    drawing.figure.colorbar(picture, label="accuracy (%); grey: no test image")
    panel.set_yticks(range(len(attrs)), attrs)
    panel.set_xticks(range(len(objs)), objs, rotation=45, ha="right", rotation_mode="anchor")
    for row, column in np.argwhere(unseen):
        panel.add_patch(
            Rectangle((column - 0.45, row - 0.45), 0.9, 0.9, fill=False, color="#d55e00", lw=3 * step + 0.5)
        )
    if written:
        for row, column in np.argwhere(~np.isnan(accuracy)):
            value = accuracy[row, column]
            panel.text(column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 60 else "black")
    return drawing
