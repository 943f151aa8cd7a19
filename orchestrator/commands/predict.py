"""`orch predict`: labels images with a model that `orch fit` saved. It runs in this process, without Ray."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.commands.output import Destination, rows_text
from orchestrator.execution.new_images import NewImages
from tasks.model.fitted_model import FittedModel, Guess, Vectors

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json")}
_PROBABILITIES = ("probability", "attr_probability", "obj_probability")

Labelled = tuple[str, list[dict[str, Any]]]  # an image's name, and its guesses with their probabilities


def predict(images: NewImages, destination: Destination, *, top: int, bias: float | None) -> bool:
    """Write the `top` guesses for every readable image, and return whether any image was unreadable.

    Raises:
        InputError: If an input or the destination is unusable. The destination is checked before any work.
    """
    form = destination.check(_FORMATS, [images.model, *images.files])
    labelled = [
        each
        for names, vectors in images.vectors()
        for each in zip(names, _guesses(images.fitted, vectors, top, bias), strict=True)
    ]
    destination.write(_format_predictions(labelled, form))
    return images.report_problems(destination.output)


def _guesses(model: FittedModel, vectors: Vectors, top: int, bias: float | None) -> Iterator[list[dict[str, Any]]]:
    """Yield each image's best guesses, each with the probability of its pair, of its attribute and of its object."""
    attrs, objs = ({name: number for number, name in enumerate(model.about[kind])} for kind in ("attrs", "objs"))
    classes = model.classes
    rows = (row for block in model.probabilities(vectors, bias) for row in zip(*block, strict=True))
    for guesses, (of_classes, of_attrs, of_objs) in zip(model.guesses(vectors, top, bias), rows, strict=True):
        found = []
        for guess in guesses:
            attr, obj = attrs.get(guess.attr, 0), objs[guess.obj]
            of_class = float(of_classes[np.searchsorted(classes, model.grid.number(attr, obj))])
            shares = of_class, float(of_attrs[attr]) if model.predicts_pairs else None, float(of_objs[obj])
            found.append(guess._asdict() | dict(zip(_PROBABILITIES, shares, strict=True)))
        yield found


def _format_predictions(labelled: Sequence[Labelled], form: str) -> str:
    if form == "jsonl":
        return rows_text(form, (), [{"image": name, "predictions": guesses} for name, guesses in labelled], words=0)
    rows = [{"image": name, "rank": n, **guess} for name, guesses in labelled for n, guess in enumerate(guesses, 1)]
    if form == "csv":
        return rows_text(form, ("image", "rank", *Guess._fields, *_PROBABILITIES), rows, words=0)
    for row in rows:
        row["image"], row["pair"] = (
            row["image"] if row["rank"] == 1 else "",
            {True: "seen", False: "unseen"}.get(row["seen"]),
        )
        row["of attr"], row["of obj"] = row["attr_probability"], row["obj_probability"]
    return rows_text(form, ("image", "attr", "obj", "pair", "score", "probability", "of attr", "of obj"), rows, words=4)
