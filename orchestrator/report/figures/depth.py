"""Plots the accuracy of attributes and of objects against the layer that a cell was fitted on."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.report.figures.drawing import COLOURS, Drawing, panels, wrapped
from orchestrator.report.figures.names import grid_name, method_name, row_name
from orchestrator.report.grid import Row, grids
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Estimate, Score
from tasks.study.features import ALL, layer_number

_LINES = {"attr_acc": "attributes", "obj_acc": "objects", "avg_acc": "objects", "worst_group_acc": "worst group"}


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    for grid in grids(score for score in scores if score.headline and score["features"] not in (None, ALL)):
        parts: dict[str, list[Score]] = {}
        for row in sorted(grid.rows, key=_depth):
            words = row_name(row, [axis for axis in grid.axes() if axis != "features"])
            for score in row.scores.values():
                parts.setdefault(f"{words} {method_name(score)}", []).append(score)
        if not (parts := {label: by_depth for label, by_depth in parts.items() if len(by_depth) > 1}):
            continue
        name = f"depth-{grid.name}-{grid.dataset}-{grid.world or grid.task}"
        drawing, axes = panels(name, f"Accuracy by depth: {grid_name(grid)}", len(parts))
        for panel, (label, by_depth) in zip(axes, parts.items(), strict=False):
            places = np.arange(len(by_depth))
            for colour, metric in zip(
                COLOURS, (metric for metric in _LINES if metric in by_depth[0].metrics), strict=False
            ):
                values, lows, highs = np.array([s.metrics[metric] or Estimate(np.nan) for s in by_depth], dtype=float).T
                panel.plot(places, values, "-o", markersize=4, color=colour, label=_LINES[metric])
                panel.fill_between(places, lows, highs, color=colour, alpha=0.2, lw=0)
            panel.set_xticks(places, [str(layer_number(score["features"]) or "out") for score in by_depth])
            panel.set(title=wrapped(label), xlabel="block, or the output", ylabel="accuracy (%)", ylim=(0, 100))
        drawing.legend()
        yield drawing


def _depth(row: Row) -> float:
    return layer_number(row.settings["features"]) or np.inf
