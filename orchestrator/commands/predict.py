"""`orch predict`: labels images with a model that `orch fit` saved. It runs in this process, without Ray."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.output import Destination, rows_text
from orchestrator.display import Display
from orchestrator.exit_status import FAILED

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json")}
_TABLE_COLUMNS = ("image", "attr", "obj", "pair", "score", "probability", "of attr", "of obj")


def predict(
    model: options.FittedFile,
    images: options.Images,
    top: Annotated[int, typer.Option(metavar="K", min=1, max=100, help="How many pairs for each image.")] = 3,
    bias: options.Bias = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="table, csv or jsonl.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the labels to this file.")] = None,
    overrides: options.EncoderOverrides = None,
    plugins: options.Plugins = None,
    same_model: options.SameModel = False,
    cache: options.CacheFolder = None,
    min_probability: Annotated[
        float | None, typer.Option(metavar="P", help="Give no label if the best one is less probable than this.")
    ] = None,
    abstain_unfamiliar: Annotated[
        bool, typer.Option("--abstain-unfamiliar", help="Give no label to an image that is unlike the training ones.")
    ] = False,
) -> int:
    from orchestrator.execution.new_images import Labeller, as_rows  # the help should not wait for torch

    labeller = Labeller(model, cache=cache, overrides=overrides or (), plugins=plugins, same_model=same_model)
    destination = Destination(output, form)
    form = destination.check(_FORMATS, [model, *labeller.select(images)])
    with events.listening(Display(quiet=not (output or sys.stdout.isatty()))):  # progress stays out of a pipe
        columns, labels = labeller.label(top, bias, min_probability, abstain_unfamiliar)
    rows = labels if form == "jsonl" else as_rows(labels)
    if form == "table":
        for row in rows:
            row["image"] = row["image"] if row["rank"] == 1 else ""
            row["pair"] = {True: "seen", False: "unseen"}.get(row["seen"], row["abstained"])
            row["of attr"], row["of obj"] = row["attr_probability"], row["obj_probability"]
    destination.write(rows_text(form, _TABLE_COLUMNS if form == "table" else columns, rows, words=4))
    return FAILED if labeller.report_problems(output) else 0
