"""The source for a `precomputed` model, whose vectors come from a user's `.npz` file."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.embeddings import Embeddings
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError


class PrecomputedSource(Source):
    """The embeddings of one dataset in a user's `.npz` file.

    No image file is opened. With `skip`, images that have no vector in the file are left out.
    """

    def __init__(self, spec: PrecomputedSpec, dataset: Dataset, cache: Cache, *, skip: bool) -> None:
        traits, self._curvature = spec.describe(dataset.name)
        self.file, self._cache = spec.file_for(dataset.name), cache
        if skip:
            present, flaw = self.file.image_names(), f"has no embedding in {self.file.path}"
            absent = [name for name in dataset.manifest.images if name not in present]
            dataset = Dataset(dataset.name, dataset.manifest, dict.fromkeys(absent, flaw))
        super().__init__(dataset, traits)
        self._digest = cache.file_digest(self.file.path)

    @cached_property
    def key(self) -> str:
        images = list(self.dataset.manifest.images)
        return digest_of([self._digest, self.traits.geometry, self._curvature, images, self.dataset.labels_key])

    def embeddings(self) -> Embeddings:
        vectors = self._unchanged(self.file.images(self.dataset.manifest.images))
        return Embeddings(self.dataset.labels, vectors, self.traits.geometry, self._curvature)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        return self._unchanged(self.file.texts(prompts))

    def describe(self) -> dict[str, Any]:
        return {"revision": f"sha256:{self._digest}", "geometry": self.traits.geometry, "curvature": self._curvature}

    def check(self, units: Sequence[WorkUnit]) -> None:
        """Raise an `InputError` if a vector that the work units need is missing from the file or is unusable."""
        width = self.embeddings().vectors.shape[1]
        if (prompts := self.prompts(units)) and (text_width := self.texts(prompts).shape[1]) != width:
            raise InputError(
                f"{self.file.path}: `image_embeddings` is {width} wide and `text_embeddings` {text_width}. "
                "Save both from the model's shared space."
            )

    def _unchanged(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `vectors`, after checking that their file has not changed since it was hashed."""
        if self._cache.file_digest(self.file.path) != self._digest:
            raise InputError(f"{self.file.path} changed during the run. Run again.")
        return vectors
