"""Plots the best validation score that was reached at each value of a tuned setting."""

from collections.abc import Iterator, Sequence

import polars as pl

from orchestrator.report.figures.drawing import Drawing, colour_of, panels, wrapped
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import ROWS, Score, distinct, grouped


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    trials = run.table("trials").drop_nulls("value").partition_by(ROWS, as_dict=True)
    for place, members in grouped((score for score in distinct(scores) if score.key(ROWS) in trials), PLACE).items():
        parts = [(cell, setting) for cell in grouped(members, ("cell",)).values() for setting in cell[0]["tuned"]]
        names, title = phrases(members), f"Tuning on {place_of(*place)}. Dots mark what was chosen"
        drawing, axes = panels(f"tuning-{place[0]}-{place[2] or place[1]}", title, len(parts))
        for panel, (cell, setting) in zip(axes, parts, strict=False):
            for score in cell:
                tried, method = trials[score.key(ROWS)], score["method"]
                values, bests, chosen = tried.group_by(setting).agg(pl.max("value"), pl.any("chosen")).sort(setting)
                panel.plot(values, bests, "-o", markevery=chosen.to_list(), color=colour_of(method), label=method)
            name = wrapped(names[score].removesuffix(method))
            panel.set(title=name, xlabel=setting, ylabel=f"{tried['metric'][0]} on val")
        drawing.legend()
        yield drawing
