"""The kinds of model that are a user's file: `precomputed` embeddings, and `scores` that a model gave elsewhere."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from tasks.datasets.labels import PromptKind
from tasks.encoders.array_file import ArrayFile
from tasks.encoders.base import FileSpec, Traits
from tasks.encoders.embedding_file import EmbeddingFile
from tasks.errors import InputError
from tasks.spec import one_of
from tasks.study.choices import GEOMETRIES, layer_name

TRAITS = Traits("", has_text=False, has_vectors=False)

_ARRAYS: dict[PromptKind, str] = {"pair": "scores", "attr": "attr_scores", "obj": "obj_scores"}
_BLOCK = 1 << 23  # how many scores are read at once


class PrecomputedSpec(FileSpec):
    """Embeddings in the file at `path`.

    `geometry` and `curvature` override the values that the file states. `layers` chooses among the file's layers,
    all of which are offered by default. `same_model` vouches that the files which `train_from` joins are of one model.
    """

    geometry: Annotated[str, one_of(GEOMETRIES)] | None = None
    curvature: Annotated[float, Field(gt=0)] | None = None
    same_model: bool = False

    @model_validator(mode="after")
    def _check_curvature(self) -> Self:
        if self.geometry not in (None, "hyperbolic") and self.curvature is not None:
            raise ValueError("`curvature` goes with `geometry: hyperbolic` only. Set that, or delete the curvature")
        return self

    def guess_traits(self) -> Traits:
        """Guess the model's traits, for a plan that is made without the file."""
        return Traits(self.geometry or "euclidean", has_text=True, layers=self.layers)

    def describe(self, dataset: str) -> tuple[Traits, float | None]:
        """Return the model's traits and curvature, from this entry's keys and the dataset's file of embeddings."""
        file = self.file_for(dataset)
        traits, curvature = file.header()
        geometry = self.geometry or traits.geometry
        if geometry != "hyperbolic" and self.curvature:
            raise InputError(f"{file.path}: `curvature` goes with `geometry: hyperbolic`. Add that key to the model.")
        curvature = self.curvature or curvature if geometry == "hyperbolic" else None
        if geometry == "hyperbolic" and not curvature:
            raise InputError(
                f"{file.path}: hyperbolic embeddings need the model's `curvature`. Add it to the model's keys in the "
                "sweep file, as in `curvature: 1.0`."
            )
        if lacking := [layer_name(number) for number in self.layers if number not in traits.layers]:
            raise InputError(f"{file.path}: no array `{lacking[0]}`. Save one, or change the model's `layers`.")
        return replace(traits, geometry=geometry, layers=self.layers or traits.layers), curvature

    def file_for(self, dataset: str) -> EmbeddingFile:
        """Return the dataset's file of embeddings, without opening it."""
        return EmbeddingFile(self.path_for(dataset))


class ScoresSpec(FileSpec):
    """The scores in the file at `path`. With `cosines`, they get the paper's calibration as its own methods do."""

    cosines: bool = False

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layers:
            raise ValueError("scores have no `layers`. Delete that key")
        return self


class ScoreFile(ArrayFile):
    """An `.npz` file with `images`, and either `pairs` and `scores`, or `attrs`, `objs` and the scores of each.

    Attributes:
        images: The normalised name of each row's image.
        names: The names of the columns, for the pairs or else for the attributes and for the objects.
        unused: The names of its other arrays.
    """

    content, version = "the scores", 1

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as arrays:
            self._require_version(arrays)
            kinds: list[PromptKind] = ["attr", "obj"] if {"attr_scores", "obj_scores"} & arrays.keys() else ["pair"]
            if "scores" in arrays and kinds != ["pair"]:
                raise InputError(
                    f"{path}: it has scores of pairs and of concepts. Save each kind as a model of its own."
                )
            self.images = self.image_names()
            names = {kind: self._array(arrays, f"{kind}s") for kind in kinds}
            texts = {k: np.char.decode(a, "utf-8", "replace") for k, a in names.items() if a.dtype.kind == "S"}
            self.names = names | texts
            used = {"format_version", "images", *(name for kind in kinds for name in (f"{kind}s", _ARRAYS[kind]))}
            self.unused = [name for name in arrays if name not in used]
        if repeated := [name for name, count in Counter(self.images).items() if count > 1]:
            raise InputError(f"{path}: `images` has {repeated[0]!r} twice. Keep one row.")

    def blocks(self) -> Iterator[tuple[slice, dict[PromptKind, NDArray[Any]]]]:
        """Yield the scores of one slice of the `images` after another."""
        count, step = len(self.images), max(_BLOCK // max(1, *map(len, self.names.values())), 1)
        readers = [self._row_blocks(_ARRAYS[kind], (count, len(names)), step) for kind, names in self.names.items()]
        for start, *arrays in zip(range(0, count, step), *readers, strict=True):
            yield slice(start, start + step), dict(zip(self.names, arrays, strict=True))
