"""Plots how far attributes, objects and images lie from the hyperbolic origin, as in the paper's Figures 4 and 5."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.report.figures.drawing import COLOURS, Drawing, panels, wrapped
from orchestrator.report.figures.names import name_of, score_names
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import ROWS, Score, distinct, grouped

_KINDS = {"attr": "attributes", "obj": "objects", "image": "images"}


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    radii = run.table("radii").partition_by(ROWS, as_dict=True)
    for (dataset,), members in grouped((s for s in distinct(scores) if s.key(ROWS) in radii), ("dataset",)).items():
        drawing, axes = panels(
            f"radii-{dataset}", f"Distance from the origin on {name_of(members[0], 'dataset')}", len(members)
        )
        for panel, (score, name) in zip(axes, score_names(members).items(), strict=False):
            kinds, values = radii[score.key(ROWS)].select("kind", "radius")
            values = values.round(9)  # a range as narrow as rounding error cannot be divided into bins
            edges = np.histogram_bin_edges(values.to_numpy(), 30).tolist()
            for colour, (kind, label) in zip(COLOURS, _KINDS.items(), strict=False):
                radius = values.filter(kinds == kind).to_numpy()
                shares = np.full(len(radius), 100 / len(radius))
                panel.hist(radius, edges, weights=shares, color=colour, alpha=0.6, label=label)
            panel.set(title=wrapped(name), xlabel="radius", ylabel="share (%)")
        drawing.legend()
        yield drawing
