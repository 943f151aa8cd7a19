"""`orch predict` and `orch search`: use a model that `orch fit` saved on new images, in this process."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from scipy.special import expit

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.output import Destination, format_option, rows_text
from orchestrator.events import Display
from orchestrator.report.rendering import render
from orchestrator.termination import FAILED
from tasks.datasets.labels import label_finder
from tasks.errors import InputError, first_few, nearest
from tasks.images.decoding import BadImageError, is_image, thumbnail

if TYPE_CHECKING:
    from torch import Tensor

    from tasks.model.fitted_model import FittedModel

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json")}
_TABLE_COLUMNS = ("image", "attr", "obj", "pair", "score", "probability", "of attr", "of obj")
_SEARCH_FORMATS = _FORMATS | {"html": (".html", ".htm")}
_SEARCH_COLUMNS = ("image", "rank", "probability")


def predict(
    model: options.FittedFile,
    images: options.Images,
    top: Annotated[int, typer.Option(metavar="K", min=1, max=100, help="How many pairs for each image.")] = 3,
    bias: options.Bias = None,
    form: Annotated[str | None, format_option(_FORMATS)] = None,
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
    from orchestrator.labeller import Labeller, as_rows  # the help should not wait for torch

    labeller = Labeller(model, cache=cache, overrides=overrides or (), plugins=plugins, same_model=same_model)
    destination = Destination(output, form, _FORMATS, [model, *labeller.select(images)])
    with events.listening(Display(quiet=not (output or sys.stdout.isatty()))):  # progress stays out of a pipe
        columns, labels = labeller.label(top, bias, min_probability, abstain_unfamiliar)
    rows = labels if destination.form == "jsonl" else as_rows(labels)
    if destination.form == "table":
        for row in rows:
            row["image"] = row["image"] if row["rank"] == 1 else ""
            row["pair"] = {True: "seen", False: "unseen"}.get(row["seen"], row["abstained"])
            row["of attr"], row["of obj"] = row["attr_probability"], row["obj_probability"]
        columns = list(_TABLE_COLUMNS)
    destination.write(rows_text(destination.form, columns, rows, words=4))
    return FAILED if labeller.report_problems(output) else 0


def search(
    model: options.FittedFile,
    images: options.Images,
    attr: Annotated[str | None, typer.Option(metavar="A", help="The attribute to find.")] = None,
    obj: Annotated[str | None, typer.Option(metavar="O", help="The object to find.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many images to list.")] = 20,
    bias: options.Bias = None,
    form: Annotated[str | None, format_option(_SEARCH_FORMATS)] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what is found to this file.")] = None,
    overrides: options.EncoderOverrides = None,
    plugins: options.Plugins = None,
    same_model: options.SameModel = False,
    cache: options.CacheFolder = None,
) -> int:
    from orchestrator.labeller import Labeller

    labeller = Labeller(model, cache=cache, overrides=overrides or (), plugins=plugins, same_model=same_model)
    destination = Destination(output, form, _SEARCH_FORMATS, [model, *labeller.select(images)])
    names, odds = list[str](), list[float]()
    wanted = wanted_classes(labeller.fitted, attr, obj)
    with events.listening(Display(quiet=not (output or sys.stdout.isatty()))):  # progress stays out of a pipe
        for batch, vectors in labeller.vectors():
            names += batch
            odds += labeller.fitted.with_bias(bias).log_odds(vectors, wanted).tolist()
    best = np.argsort(-np.array(odds), kind="stable")[:top]
    rows = [{"image": names[row], "rank": n, "probability": float(expit(odds[row]))} for n, row in enumerate(best, 1)]
    if destination.form == "html":
        pictures = [row | {"jpeg": _picture(labeller.places.get(row["image"], Path(row["image"])))} for row in rows]
        query = " ".join(filter(None, (attr, obj)))
        destination.write(render("contact_sheet.html", query=query, rows=pictures, count=len(names)))
    else:
        destination.write(rows_text(destination.form, _SEARCH_COLUMNS, rows, words=1))
    return FAILED if labeller.report_problems(output) else 0


def wanted_classes(model: "FittedModel", attr: str | None, obj: str | None) -> "Tensor":
    """Return a mask of the model's classes that have the attribute and the object. None stands for any.

    Raises:
        InputError: If the model does not know a name, or never predicts what is asked for.
    """
    if attr is None and obj is None:
        raise InputError("say what to find, with --attr, --obj or both.")
    if attr is not None and not model.predicts_pairs:
        raise InputError("--attr: a fit of the task robustness predicts only objects. Give --obj alone.")
    attrs, objs = model.grid.split(model.classes)
    wanted = objs.new_ones(len(objs)).bool()
    for kind, name, numbers in (("attr", attr, attrs), ("obj", obj, objs)):
        if name is not None:
            known = list(map(str, model.about[f"{kind}s"]))
            if (number := label_finder(known)(name)) is None:
                hint = f"{nearest(name, known)}It has:{first_few(known, limit=40)}"
                raise InputError(f"--{kind} {name}: the model has no such name. {hint}")
            wanted &= numbers == number
    if not wanted.any():
        raise InputError(
            f"the model never predicts {' '.join(filter(None, (attr, obj)))!r}. It needs training images of each "
            "concept, and to be fitted with `world: open` and no `feasibility`."
        )
    return wanted


def _picture(path: Path) -> bytes | None:
    """Return an image's thumbnail, or None if there is no such image, as is usual with a file of embeddings."""
    try:
        return thumbnail(path.read_bytes()) if path.is_file() and is_image(path) else None
    except (BadImageError, OSError, ValueError):
        return None
