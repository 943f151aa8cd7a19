"""Plots seen against unseen accuracy: a figure for each grid, a panel for each row, and a line for each method."""

from collections.abc import Iterator, Sequence

from orchestrator.report.figures.drawing import Drawing, colour_of, panels, wrapped
from orchestrator.report.grid import grids
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import ROWS, Score


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    curves, drawn = run.table("curves").filter(calibration="exact").partition_by(ROWS, as_dict=True), set()
    for grid in grids(score for score in scores if score.key(ROWS) in curves):
        if (content := frozenset(score.identity for score in grid.scores)) in drawn:
            continue
        drawn.add(content)
        title = f"Seen against unseen accuracy: {grid.title} ({grid.about()}). Dots mark hm_exact"
        drawing, axes = panels(f"curves-{grid.name}-{grid.dataset}-{grid.world}", title, len(grid.rows), shared=True)
        for panel, row in zip(axes, grid.rows, strict=False):
            for method, score in row.scores.items():
                seen, unseen = curves[score.key(ROWS)].select("seen", "unseen")
                best = (seen * unseen / (seen + unseen + 1e-9)).arg_max()
                panel.plot(unseen, seen, "-o", markevery=[best], markersize=4, color=colour_of(method), label=method)
            name = wrapped(" ".join(row.labels(grid.axes())))
            panel.set(title=name, xlabel="unseen accuracy (%)", ylabel="seen accuracy (%)")
        axes[0].set(xlim=(0, None), ylim=(0, None))
        drawing.legend()
        yield drawing
