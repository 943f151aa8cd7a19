"""The source for a `precomputed` model, whose vectors come from a user's file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import FileSource
from orchestrator.sources.dataset import Dataset
from tasks.embeddings import Embeddings
from tasks.encoders.embedding_file import EmbeddingFile
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError
from tasks.likeness import Typical


class PrecomputedSource(FileSource[EmbeddingFile]):
    """The embeddings of one dataset in a user's file. A dataset with `train_from` may have them in two.

    `may_skip` says of a dataset's name whether its images that have no vector are left out.
    """

    noun = "stored vector"

    def __init__(self, spec: PrecomputedSpec, dataset: Dataset, cache: Cache, may_skip: Callable[[str], bool]) -> None:
        self._spec, self.file = spec, spec.file_for(dataset.name)
        traits, self._curvature = spec.describe(dataset.name)
        # `orch embed` writes one file for a dataset with `train_from`, under the names that its images have there.
        start = f"{dataset.manifest.trains_on}:"
        is_joined = dataset.parts and any(name.startswith(start) for name in self.file.image_names())
        parts = []
        for part in [dataset] if is_joined else dataset.originals():
            file, names = spec.file_for(part.name), part.manifest.images
            if may_skip(part.name):
                found = file.image_rows(names)
                part = part.without({name: f"has no embedding in {file.path}" for name in names if name not in found})
            parts.append((file, part))
        super().__init__(Dataset.join([part for _, part in parts]), traits, cache, parts)
        if len(parts) > 1:
            self._require_one_space(*parts[0])

    def key_with(self, labels_key: str) -> str:
        return digest_of([self.digest, self.traits.geometry, self._curvature, self.dataset.manifest.images, labels_key])

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        inner = {layer: self._images(layer) for layer in layers}
        return Embeddings(self.dataset.labels, self._images(None), self.traits.geometry, self._curvature, inner)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        with self.unchanged():
            return self.file.texts(prompts)

    def describe(self) -> dict[str, Any]:
        about = super().describe() | {"geometry": self.traits.geometry, "curvature": self._curvature}
        return about | {"layers": list(self.traits.layers)} if self.traits.layers else about

    def model_key(self) -> str | None:
        return self.file.model_key()

    def check(self, units: Sequence[WorkUnit]) -> Embeddings:
        width = (embeddings := self.embeddings_for(units)).vectors.shape[1]
        if (prompts := self.prompts(units)) and (text_width := self.texts(prompts).shape[1]) != width:
            raise InputError(
                f"{self.file.path}: `image_embeddings` is {width} wide and `text_embeddings` {text_width}. "
                "Save both from the model's shared space."
            )
        return embeddings

    def _images(self, layer: int | None) -> NDArray[np.float32]:
        """Return the images' vectors of the output, or of one layer."""
        manifest, first = self.dataset.manifest, self.parts[0][0]
        with self.unchanged():
            if len(self.parts) == 1:
                return self.file.images(manifest.images, layer)
            count, start = int(manifest.table["borrowed"].sum()), f"{manifest.trains_on}:"
            fitted = first.images([name.removeprefix(start) for name in manifest.images[:count]], layer)
            tested = self.file.images(manifest.images[count:], layer)
        if fitted.shape[1] != tested.shape[1]:
            raise InputError(f"{first.path} and {self.file.path}: their vectors are not equally wide.")
        is_vouched = self._spec.same_model or first.path == self.file.path or (first.model_key() and self.model_key())
        contrast = Typical.of(fitted).contrast(tested, by_length=self.traits.geometry != "spherical")
        if contrast and not is_vouched:
            raise InputError(
                f"{self.file.path}: its vectors seem to be of another model than those of {first.path}, as {contrast}. "
                "Embed both datasets alike; or, if they are of one model, set its key `same_model: true`."
            )
        return np.concatenate([fitted, tested])

    def _require_one_space(self, file: EmbeddingFile, fitted: Dataset) -> None:
        """Raise an `InputError` if the `file` of the dataset that is trained on says that it is of another model."""
        (traits, curvature), both = self._spec.describe(fitted.name), f"{file.path} and {self.file.path}"
        if (traits.geometry, curvature) != (self.traits.geometry, self._curvature):
            raise InputError(f"{both}: their geometry or curvature differs.")
        if not self._spec.same_model and len({file.model_key(), self.model_key()} - {None}) > 1:
            raise InputError(f"{both}: they were embedded with other weights or preprocessing. Use one model for both.")
