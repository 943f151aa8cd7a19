"""The `precomputed` encoder: embeddings that are already in a file."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tasks.encoders.base import FileSpec, Traits
from tasks.encoders.embedding_file import EmbeddingFile
from tasks.errors import InputError
from tasks.spec import one_of
from tasks.study.features import layer_name
from tasks.study.geometries import GEOMETRIES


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
