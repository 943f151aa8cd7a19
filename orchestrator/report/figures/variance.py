"""Plots the variance of images and primitives by dataset. With intrinsic primitives, this is the paper's Figure 3."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.report.figures.drawing import COLOURS, Drawing, panels, wrapped
from orchestrator.report.figures.names import name_of, score_names
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, grouped, metrics_of

_BARS = {"variance_attr{}": "attribute primitives", "variance_obj{}": "object primitives", "variance": "images"}
_WIDTH = 0.27


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    for (experiment,), members in grouped((s for s in scores if "variance" in s.metrics), ("experiment",)).items():
        parts: dict[str, list[Score]] = {}
        for score, name in score_names(members).items():
            parts.setdefault(name, []).append(score)
        kind = "intrinsic" if "variance_attr_intrinsic" in metrics_of(members) else "tangent"
        title = f"Variance of images and {kind} primitives: {experiment}"
        drawing, axes = panels(f"variance-{experiment}", title, len(parts))
        for panel, (name, bars) in zip(axes, parts.items(), strict=False):
            places = np.arange(len(bars))
            for shift, (template, label) in enumerate(_BARS.items()):
                metric = template.format("_intrinsic" if kind == "intrinsic" else "")
                values = [found.value if (found := score.metrics.get(metric)) else np.nan for score in bars]
                panel.bar(places + _WIDTH * (shift - 1), values, _WIDTH, color=COLOURS[shift], label=label)
            panel.set_xticks(
                places, [wrapped(name_of(score, "dataset"), 16) for score in bars], rotation=20 if len(bars) > 2 else 0
            )
            panel.set(title=wrapped(name), ylabel="mean squared distance")
        drawing.legend()
        yield drawing
