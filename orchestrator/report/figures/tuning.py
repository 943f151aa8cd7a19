"""Plots the best validation score that was reached at each value of a tuned setting."""

from collections.abc import Iterator, Sequence

import polars as pl

from orchestrator.report.figures.drawing import Drawing, line_of, panels, wrapped
from orchestrator.report.figures.names import place_name, score_names
from orchestrator.report.labels import PLACE
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import ROWS, Score, distinct, grouped


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    trials = run.table("trials").drop_nulls("value").partition_by(ROWS, as_dict=True)
    for place, members in grouped((score for score in distinct(scores) if score.key(ROWS) in trials), PLACE).items():
        parts = [(cell, setting) for cell in grouped(members, ("cell",)).values() for setting in cell[0]["tuned"]]
        names, title = (
            score_names(members, with_method=False),
            f"Tuning on {place_name(members[0])}. Dots mark what was chosen",
        )
        drawing, axes = panels(f"tuning-{place[0]}-{place[2] or place[1]}", title, len(parts))
        for panel, (cell, setting) in zip(axes, parts, strict=False):
            for score in cell:
                tried = trials[score.key(ROWS)]
                values, bests, chosen = tried.group_by(setting).agg(pl.max("value"), pl.any("chosen")).sort(setting)
                panel.plot(values, bests, marker="o", markevery=chosen.to_list(), **line_of(score))
            name = wrapped(names[score])
            panel.set(title=name, xlabel=setting, ylabel=f"{tried['metric'][0]} on val")
        drawing.legend()
        yield drawing
