"""Vectors that an encoder computes, and the embedding cache keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Job
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.catalog import EMBEDDING_VERSION
from tasks.cells.inputs import Embeddings
from tasks.encoders.base import EncoderSpec, Traits, Weights
from tasks.encoders.interface import Mode, Profile


@dataclass(frozen=True)
class Shortfall:
    """What only the loaded model can supply: the images of these rows, these prompts, and perhaps its profile."""

    rows: list[int]
    prompts: list[str]
    profile: bool

    def __bool__(self) -> bool:
        return bool(self.rows or self.prompts or self.profile)


def prompt_key(prompt: str) -> str:
    """A prompt's key in the embedding cache."""
    return digest_bytes(prompt.encode(errors="backslashreplace"))


class EncodedSource(Source):
    """A model that is run. All its vectors of the dataset are of one `mode`."""

    def __init__(self, spec: EncoderSpec, weights: Weights, dataset: Dataset, traits: Traits, cache: Cache) -> None:
        super().__init__(dataset, traits)
        assert dataset.contents is not None
        self.spec, self.weights, self.contents, self._cache = spec, weights, dataset.contents, cache
        self._model_key = digest_of([EMBEDDING_VERSION, spec.encoder, dict(weights.identity)])
        self.mode = spec.modes()[0]

    @property
    def key(self) -> str:
        return digest_of([self._model_key, self.mode, self._data_key])

    def image_store(self) -> EmbeddingStore:
        """The images' vectors, by content hash."""
        return self._cache.embeddings(self._model_key, f"images-{self.mode.precision}-{self.mode.decoder}")

    def text_store(self) -> EmbeddingStore:
        """The prompts' vectors, by `prompt_key`."""
        return self._cache.embeddings(self._model_key, f"texts-{self.mode.precision}")

    def choose_mode(self, jobs: Sequence[Job]) -> None:
        """Take the mode in which most is cached, so that a rerun on other hardware loads no model."""

        def cached(mode: Mode) -> tuple[int, bool]:
            self.mode = mode
            keys = [self.result_key(job.cell, evaluation) for job in jobs for evaluation in job.evaluations]
            return sum(map(self._cache.has_result, keys)), not self.image_store().is_empty()

        self.mode = max(self.spec.modes(), key=cached)

    def adopt(self, profile: Profile) -> None:
        """Take the mode of the loaded model, and remember what it said of itself."""
        self.mode = profile.mode
        self._cache.write_fact(self._model_key, "profile", {"curvature": profile.curvature})

    def shortfall(self, jobs: Sequence[Job], *, force: bool) -> Shortfall:
        """What the jobs need and the cache lacks; with `force`, all that they need. Equal images count once."""
        rows = {content: row for row, content in enumerate(self.contents)}
        prompts = {prompt_key(prompt): prompt for prompt in self.prompts(jobs)}
        cached = set() if force else self.image_store().present(rows) | self.text_store().present(prompts)
        return Shortfall(
            [row for key, row in rows.items() if key not in cached],
            [prompt for key, prompt in prompts.items() if key not in cached],
            self._cache.read_fact(self._model_key, "profile") is None,
        )

    def embeddings(self) -> Embeddings:
        curvature = self._cache.read_fact(self._model_key, "profile")["curvature"]
        return Embeddings(self.dataset.labels, self.image_store().read(self.contents), self.traits.geometry, curvature)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        return self.text_store().read([prompt_key(prompt) for prompt in prompts])

    def describe(self) -> dict[str, Any]:
        profile = self._cache.read_fact(self._model_key, "profile") or {}
        return {"revision": self.weights.revision, "geometry": self.traits.geometry, **profile, **self.mode._asdict()}

    @cached_property
    def _data_key(self) -> str:
        return digest_of([self.contents, self.dataset.labels_key])
