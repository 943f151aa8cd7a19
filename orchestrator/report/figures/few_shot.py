"""Plots accuracy against the number of shots: the mean over seeds, in a band of one standard deviation."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.report.figures.drawing import Drawing, line_of, panels, wrapped
from orchestrator.report.figures.names import grid_name, row_name
from orchestrator.report.grid import Row, grids
from orchestrator.report.titles import metric_title
from orchestrator.runs.folder import Run
from orchestrator.runs.group_labels import GROUP_LABELS
from orchestrator.runs.scores import Score, grouped


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    for grid in grids(score for score in scores if score.headline and score["source"] == "images"):
        counts = sorted({row.settings["shots"] for row in grid.rows}, key=lambda shots: shots or np.inf)
        if len(counts) < 2:
            continue
        parts: dict[str, list[Row]] = {}
        for row in sorted(grid.rows, key=lambda row: counts.index(row.settings["shots"])):
            parts.setdefault(row_name(row, [axis for axis in grid.axes() if axis != "shots"]), []).append(row)
        name, metric = f"shots-{grid.name}-{grid.dataset}-{grid.world or grid.task}", str(grid.scores[0].headline)
        drawing, axes = panels(name, f"Few-shot curves: {grid_name(grid)}", len(parts), shared=True)
        for panel, (label, rows) in zip(axes, parts.items(), strict=False):
            lines = grouped((score for row in rows for score in row.scores.values()), ["method", GROUP_LABELS])
            for of_method in lines.values():
                points = [
                    (counts.index(s["shots"]), m.value, s.spread.get(metric, 0))
                    for s in of_method
                    if (m := s.metrics[metric])
                ]
                places, means, spreads = np.array(points).reshape(-1, 3).T
                panel.plot(places, means, marker="o", markersize=4, **(line := line_of(of_method[0])))
                panel.fill_between(places, means - spreads, means + spreads, color=line["color"], alpha=0.2, lw=0)
            panel.set_xticks(range(len(counts)), [str(shots or "all") for shots in counts])
            panel.set(title=wrapped(label), xlabel="training images of each pair", ylabel=metric_title(metric))
        drawing.legend()
        yield drawing
