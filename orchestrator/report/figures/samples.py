"""Shows sample training images of each dataset, as in the paper's Figure 6."""

import io
from collections.abc import Iterator, Sequence

import polars as pl
from PIL import Image

from orchestrator.report.figures.drawing import Drawing, panels, wrapped
from orchestrator.report.figures.names import name_of
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score


def draw(run: Run, scores: Sequence[Score]) -> Iterator[Drawing]:
    samples = run.table("pictures").filter(pl.col("outcomes").is_null())
    for dataset, name in {score["dataset"]: name_of(score, "dataset") for score in scores}.items():
        if rows := samples.filter(dataset=dataset).select("attr", "obj", "jpeg").rows():
            drawing, axes = panels(f"samples-{dataset}", f"Samples of {name}", len(rows), size=(1.6, 1.6), across=6)
            for panel, (attr, obj, jpeg) in zip(axes, rows, strict=False):
                panel.imshow(Image.open(io.BytesIO(jpeg), formats=["JPEG"]))
                panel.set_title(wrapped(f"{attr} {obj}", 22))
                panel.set_axis_off()
            yield drawing
