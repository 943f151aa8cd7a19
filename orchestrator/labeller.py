"""Labelling new images with a fitted file, for `orch predict` and Python."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from orchestrator import events
from orchestrator.events import Display
from orchestrator.execution.new_images import NewImages
from tasks.errors import InputError, first_few
from tasks.model.fitted_model import Guess

_GUESS = (*Guess._fields, "probability", "attr_probability", "obj_probability")
_TYPES = {"rank": pl.Int64, "seen": pl.Boolean} | dict.fromkeys(("image", "attr", "obj", "abstained"), pl.String)

Rows = list[dict[str, Any]]


def as_rows(labels: Rows) -> Rows:
    """Flatten what `Labeller.label` returns into a row for each guess. An image that abstained has one blank row."""
    return [
        {"image": label["image"], "rank": rank, **guess, "abstained": label.get("abstained")}
        for label in labels
        for rank, guess in enumerate([dict.fromkeys(_GUESS)] if label.get("abstained") else label["predictions"], 1)
    ]


class Labeller(NewImages):
    """A fitted file, ready to label images as `orch predict` does. Its encoder is loaded once, when it is first needed.

    Args:
        path: The fitted file.
        cache: The cache's folder. Only the images that it lacks are embedded.
        overrides: Changes to the encoder's keys like those of `--set`, such as `checkpoint=moved.pth`.
        plugins: The folder of the encoder's or the method's plug-in, unless you fitted the file yourself.
        same_model: Whether to use files of embeddings even if they look unlike the training vectors.

    Raises:
        InputError: If the file is unusable.
    """

    def predict(
        self,
        images: str | Path | Iterable[str | Path],
        *,
        top: int = 1,
        bias: float | None = None,
        min_probability: float | None = None,
        abstain_unfamiliar: bool = False,
    ) -> pl.DataFrame:
        """Return `top` rows for each image, with the columns of `orch predict --format csv`.

        Args:
            images: An image file, a folder of them or a file of embeddings; or several of those.
            top: How many pairs to give for each image.
            bias: What to add to unseen pairs' scores, in place of the fitted bias.
            min_probability: An image whose best pair is less probable gets no label.
            abstain_unfamiliar: Whether an image that is unlike all the training images gets no label.

        Raises:
            InputError: If an image cannot be read. The vectors of the others are cached.
        """
        paths = [images] if isinstance(images, str | os.PathLike) else list(images)
        for path in paths:
            if not isinstance(path, str | os.PathLike):
                raise InputError(f"give the paths of images, not a {type(path).__name__}.")
        with events.listening(Display(quiet=True)):
            self.select([Path(path).expanduser() for path in paths])
            columns, labels = self.label(top, bias, min_probability, abstain_unfamiliar)
            if self.flaws:
                raise InputError(f"some images cannot be labelled:{first_few(self.flaws)}")
            self.report_problems(None)
        return pl.DataFrame(as_rows(labels), {name: _TYPES.get(name, pl.Float64) for name in columns})

    def label(
        self, top: int, bias: float | None, min_probability: float | None, abstain_unfamiliar: bool
    ) -> tuple[list[str], Rows]:
        """Label the selected images as `predict` does. Return its columns, and each image's record of `jsonl`."""
        if min_probability is not None and not 0 <= min_probability <= 1:
            raise InputError(f"the least probability must be from 0 to 1, not {min_probability}.")
        if not isinstance(top, int) or top < 1 or not math.isfinite(bias or 0):
            raise InputError("`top` must be a whole number from 1, and `bias` a finite number.")
        familiarity = self.fitted.familiarity if abstain_unfamiliar else None
        if abstain_unfamiliar and not familiarity:
            raise InputError(f"{self.path} does not describe its training images. Fit it again, on several pairs.")
        if familiarity and familiarity.centre.any():
            events.warn(f"{self.path} may let unrelated images pass as familiar. Fit it again for a stricter test")
        may_abstain, labels = abstain_unfamiliar or min_probability is not None, Rows()
        for names, vectors in self.vectors():
            unfamiliar = familiarity.is_unfamiliar(vectors) if familiarity else np.zeros(len(names), bool)
            predictions = self.fitted.with_bias(bias).predictions(vectors, top)
            for name, found, is_unfamiliar in zip(names, predictions, unfamiliar, strict=True):
                guesses = [dict(zip(_GUESS, (*guess, *shares), strict=True)) for guess, *shares in found]
                is_unsure = (found[0][1] if found else 0) < (min_probability or 0)
                why = "unfamiliar" if is_unfamiliar else "unsure" if is_unsure else None
                labels.append({"image": name, "predictions": [] if why else guesses})
                if may_abstain:
                    labels[-1]["abstained"] = why
        return ["image", "rank", *_GUESS, *(["abstained"] if may_abstain else [])], labels
