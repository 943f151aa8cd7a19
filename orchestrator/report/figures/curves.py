"""Plots seen against unseen accuracy: a figure for each grid, a panel for each row, and a line for each method."""

from collections.abc import Iterator, Sequence

from orchestrator.report.figures.drawing import Drawing, line_of, panels, wrapped
from orchestrator.report.figures.names import grid_name, row_name
from orchestrator.report.grid import grids
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import ROWS, Score
from tasks.study.settings import has_given_scores


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    curves, drawn = run.table("curves").filter(calibration="exact").partition_by(ROWS, as_dict=True), set()
    for grid in grids(score for score in scores if score.key(ROWS) in curves):
        if (content := frozenset(score.identity for score in grid.scores)) in drawn:
            continue
        drawn.add(content)
        title = f"Seen against unseen accuracy: {grid_name(grid)}. Dots mark hm_exact"
        # Given scores are drawn in every panel, as they are what the other lines are to be compared with.
        rows = [row for row in grid.rows if not has_given_scores(row.settings)]
        given = [score for score in grid.scores if has_given_scores(score.about)]
        parts = [(row_name(row, grid.axes()), [*row.scores.values(), *given]) for row in rows] or [("", given)]
        drawing, axes = panels(f"curves-{grid.name}-{grid.dataset}-{grid.world}", title, len(parts), shared=True)
        for panel, (name, lines) in zip(axes, parts, strict=False):
            for score in lines:
                seen, unseen = curves[score.key(ROWS)].select("seen", "unseen")
                best = (seen * unseen / (seen + unseen + 1e-9)).arg_max()
                panel.plot(unseen, seen, marker="o", markevery=[best], markersize=4, **line_of(score))
            panel.set(title=wrapped(name), xlabel="unseen accuracy (%)", ylabel="seen accuracy (%)")
        axes[0].set(xlim=(0, None), ylim=(0, None))
        drawing.legend()
        yield drawing
