"""`orch search`: finds the images that most probably show a pair, or one attribute or object. It needs no Ray."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from orchestrator.commands.output import Destination, rows_text
from orchestrator.execution.new_images import NewImages
from orchestrator.report.formats.templates import render
from tasks.datasets.labels import label_finder
from tasks.errors import InputError, first_few, nearest
from tasks.images.decoding import BadImageError, is_image, thumbnail
from tasks.model.fitted_model import FittedModel

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json"), "html": (".html", ".htm")}
_COLUMNS = ("image", "rank", "probability")


def search(
    images: NewImages, destination: Destination, *, attr: str | None, obj: str | None, top: int, bias: float | None
) -> bool:
    """Write the `top` images that most probably show what is asked for, and return whether any was unreadable.

    Raises:
        InputError: If the query, an input or the destination is unusable.
    """
    form = destination.check(_FORMATS, [images.model, *images.files])
    wanted, names, odds = wanted_classes(images.fitted, attr, obj), list[str](), list[float]()
    for batch, vectors in images.vectors():
        names += batch
        odds += images.fitted.log_odds(vectors, wanted, bias).tolist()
    best = np.argsort(-np.array(odds), kind="stable")[:top]
    rows = [{"image": names[row], "rank": n, "probability": float(expit(odds[row]))} for n, row in enumerate(best, 1)]
    if form == "html":
        pictures = [row | {"jpeg": _picture(images.places.get(row["image"], Path(row["image"])))} for row in rows]
        query = " ".join(filter(None, (attr, obj)))
        destination.write(render("contact_sheet.html", query=query, rows=pictures, count=len(names)))
    else:
        destination.write(rows_text(form, _COLUMNS, rows, words=1))
    return images.report_problems(destination.output)


def wanted_classes(model: FittedModel, attr: str | None, obj: str | None) -> NDArray[np.bool_]:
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
