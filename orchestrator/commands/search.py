"""`orch search`: finds the images that most probably show a pair, or one attribute or object. It needs no Ray."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from scipy.special import expit

from orchestrator.commands import options
from orchestrator.commands.output import Destination, rows_text
from orchestrator.commands.predict import new_images
from orchestrator.exit_status import FAILED
from orchestrator.report.formats.templates import render
from tasks.datasets.labels import label_finder
from tasks.errors import InputError, first_few, nearest
from tasks.images.decoding import BadImageError, is_image, thumbnail

if TYPE_CHECKING:  # it imports torch, which the help should not wait for
    from tasks.model.fitted_model import FittedModel

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json"), "html": (".html", ".htm")}
_COLUMNS = ("image", "rank", "probability")


def search(
    model: options.FittedFile,
    images: options.Images,
    attr: Annotated[str | None, typer.Option(metavar="A", help="The attribute to find.")] = None,
    obj: Annotated[str | None, typer.Option(metavar="O", help="The object to find.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many images to list.")] = 20,
    bias: options.Bias = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="table, csv, jsonl or html.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what is found to this file.")] = None,
    overrides: options.EncoderOverrides = None,
    plugins: options.Plugins = None,
    same_model: options.SameModel = False,
    cache: options.CacheFolder = None,
) -> int:
    destination, names, odds = Destination(output, form), list[str](), list[float]()
    with new_images(model, images, cache, overrides, plugins, same_model, output) as found:
        form = destination.check(_FORMATS, [model, *found.files])
        wanted = wanted_classes(found.fitted, attr, obj)
        for batch, vectors in found.vectors():
            names += batch
            odds += found.fitted.log_odds(vectors, wanted, bias).tolist()
    best = np.argsort(-np.array(odds), kind="stable")[:top]
    rows = [{"image": names[row], "rank": n, "probability": float(expit(odds[row]))} for n, row in enumerate(best, 1)]
    if form == "html":
        pictures = [row | {"jpeg": _picture(found.places.get(row["image"], Path(row["image"])))} for row in rows]
        query = " ".join(filter(None, (attr, obj)))
        destination.write(render("contact_sheet.html", query=query, rows=pictures, count=len(names)))
    else:
        destination.write(rows_text(form, _COLUMNS, rows, words=1))
    return FAILED if found.report_problems(output) else 0


def wanted_classes(model: "FittedModel", attr: str | None, obj: str | None) -> NDArray[np.bool_]:
    """Return a mask of the model's classes that have the attribute and the object. None stands for any.

    Raises:
        InputError: If the model does not know a name, or never predicts what is asked for.
    """
    if attr is None and obj is None:
        raise InputError("say what to find, with --attr, --obj or both.")
    if attr is not None and not model.predicts_pairs:
        raise InputError("--attr: a fit of the task robustness predicts only objects. Give --obj alone.")
    attrs, objs = model.grid.split(model.classes)
    wanted = np.ones(len(objs), dtype=bool)
    for kind, name, numbers in (("attr", attr, attrs), ("obj", obj, objs)):
        if name is not None:
            wanted &= numbers == _number_of(name, list(map(str, model.about[f"{kind}s"])), f"--{kind}")
    if not wanted.any():
        raise InputError(
            f"the model never predicts {' '.join(filter(None, (attr, obj)))!r}. It needs training images of each "
            "concept, and to be fitted with `world: open` and no `feasibility`."
        )
    return wanted


def _number_of(name: str, known: Sequence[str], option: str) -> int:
    if (number := label_finder(known)(name)) is not None:
        return number
    raise InputError(
        f"{option} {name}: the model has no such name. {nearest(name, known)}It has:{first_few(known, limit=40)}"
    )


def _picture(path: Path) -> bytes | None:
    """Return an image's thumbnail, or None if there is no such image, as is usual with a file of embeddings."""
    try:
        return thumbnail(path.read_bytes()) if path.is_file() and is_image(path) else None
    except (BadImageError, OSError, ValueError):
        return None
