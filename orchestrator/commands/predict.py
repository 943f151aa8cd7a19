"""`orch predict`: labels images with a model that `orch fit` saved. It runs in this process, without Ray."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import typer

from orchestrator import events
from orchestrator.cache.store import cache_folder, writable_cache
from orchestrator.commands import options
from orchestrator.commands.output import Destination, rows_text
from orchestrator.display import Display
from orchestrator.exit_status import FAILED
from tasks.errors import InputError

if TYPE_CHECKING:  # they import torch, which the help should not wait for
    from orchestrator.execution.new_images import NewImages
    from tasks.model.fitted_model import FittedModel, Vectors

_FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json")}
_GUESS = ("attr", "obj", "seen", "score", "probability", "attr_probability", "obj_probability")


@dataclass(frozen=True)
class Asked:
    """How to label images: with how many guesses, with which bias, and when to abstain. See `Labeller.predict`."""

    top: int
    bias: float | None = None
    min_probability: float | None = None
    abstain_unfamiliar: bool = False

    def __post_init__(self) -> None:
        if self.min_probability is not None and not 0 <= self.min_probability <= 1:
            raise InputError(f"the least probability must be from 0 to 1, not {self.min_probability}.")
        if not isinstance(self.top, int) or self.top < 1 or not math.isfinite(self.bias or 0):
            raise InputError("`top` must be a whole number from 1, and `bias` a finite number.")

    @property
    def may_abstain(self) -> bool:
        return self.min_probability is not None or self.abstain_unfamiliar

    @property
    def columns(self) -> tuple[str, ...]:
        return "image", "rank", *_GUESS, *(["abstained"] if self.may_abstain else [])


class Labelled(NamedTuple):
    """An `image`'s name and its `predictions`; or none, and why it `abstained`: `unfamiliar` or `unsure`."""

    image: str
    predictions: list[dict[str, Any]]
    abstained: str | None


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
    asked, destination = Asked(top, bias, min_probability, abstain_unfamiliar), Destination(output, form)
    with new_images(model, images, cache, overrides, plugins, same_model, output) as found:
        form = destination.check(_FORMATS, [model, *found.files])
        destination.write(_format_predictions(labelled_images(found, asked), form, asked))
        return FAILED if found.report_problems(output) else 0


@contextmanager
def new_images(
    model: Path,
    images: list[Path],
    cache: str | None,
    overrides: list[str] | None,
    plugins: Path | None,
    same_model: bool,
    output: Path | None,
) -> Iterator["NewImages"]:
    """Yield the images that `orch predict` or `orch search` was given. Progress is kept out of a pipe meanwhile."""
    from orchestrator.execution.new_images import NewImages

    with (
        events.listening(Display(quiet=not (output or sys.stdout.isatty()))),
        writable_cache(cache_folder(cache)) as usable_cache,
    ):
        yield NewImages(model, images, usable_cache, overrides or (), plugins, same_model)


def labelled_images(images: "NewImages", asked: Asked) -> list[Labelled]:
    """Label every readable image."""
    if asked.abstain_unfamiliar and not images.fitted.familiarity:
        raise InputError(
            f"{images.model} does not say what its training images were like. Fit it again, on several pairs."
        )
    labelled, model = [], images.fitted
    for names, vectors in images.vectors():
        unfamiliar = model.is_unfamiliar(vectors) if asked.abstain_unfamiliar else np.zeros(len(names), bool)
        for name, guesses, is_unfamiliar in zip(
            names, _guesses(model, vectors, asked.top, asked.bias), unfamiliar, strict=True
        ):
            is_unsure = (guesses[0]["probability"] if guesses else 0) < (asked.min_probability or 0)
            why = "unfamiliar" if is_unfamiliar else "unsure" if is_unsure else None
            labelled.append(Labelled(name, [] if why else guesses, why))
    return labelled


def rows_of(labelled: Sequence[Labelled]) -> list[dict[str, Any]]:
    """Return a row for each guess, and one with no label for each image that has abstained."""
    blank = dict.fromkeys(_GUESS)
    return [
        {"image": name, "rank": rank, **guess, "abstained": why}
        for name, guesses, why in labelled
        for rank, guess in enumerate([blank] if why else guesses, 1)
    ]


def _guesses(model: "FittedModel", vectors: "Vectors", top: int, bias: float | None) -> Iterator[list[dict[str, Any]]]:
    """Yield each image's best guesses, each with the probability of its pair, of its attribute and of its object."""
    for predictions in model.predictions(vectors, top, bias):
        yield [dict(zip(_GUESS, (*guess, *shares), strict=True)) for guess, *shares in predictions]


def _format_predictions(labelled: Sequence[Labelled], form: str, asked: Asked) -> str:
    if form == "jsonl":
        keys = Labelled._fields if asked.may_abstain else Labelled._fields[:2]
        return rows_text(form, (), [dict(zip(keys, each, strict=False)) for each in labelled], words=0)
    rows = rows_of(labelled)
    if form == "csv":
        return rows_text(form, asked.columns, rows, words=0)
    for row in rows:
        row["image"], row["pair"] = (
            row["image"] if row["rank"] == 1 else "",
            {True: "seen", False: "unseen"}.get(row["seen"], row["abstained"]),
        )
        row["of attr"], row["of obj"] = row["attr_probability"], row["obj_probability"]
    return rows_text(form, ("image", "attr", "obj", "pair", "score", "probability", "of attr", "of obj"), rows, words=4)
