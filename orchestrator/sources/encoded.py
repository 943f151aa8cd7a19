"""Vectors that an encoder computes, and the embedding cache keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.images import ImageSet
from tasks.atomic import StorageError
from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Mode, Profile
from tasks.study.versions import EMBEDDING_VERSION


@dataclass(frozen=True)
class Shortfall:
    """What only the loaded model can supply.

    Attributes:
        rows: The images to embed.
        prompts: The prompts to embed, in sorted order.
        pooled: The units that need patches.
        profile: Whether the model has yet to describe itself.
        forced: Whether it includes what is cached.
    """

    rows: list[int]
    prompts: list[str]
    pooled: list[WorkUnit]
    profile: bool
    forced: bool

    def __bool__(self) -> bool:
        return bool(self.rows or self.prompts or self.pooled or self.profile)


def prompt_key(prompt: str) -> str:
    """A prompt's key in the embedding cache."""
    return digest_bytes(prompt.encode(errors="backslashreplace"))


class EncodedSource(Source):
    """A model that is run. All its vectors of the dataset's images are of one `mode`."""

    dataset: ImageSet

    def __init__(self, spec: EncoderSpec, weights: Weights, dataset: ImageSet, cache: Cache) -> None:
        super().__init__(dataset, weights.traits)
        self.spec, self.weights, self._cache = spec, weights, cache
        self.contents = dataset.keys(spec.preprocess.rendering())
        self._weights_key = digest_of([EMBEDDING_VERSION, spec.encoder, dict(weights.identity)])
        self._generation = self._first_generation = cache.generation(self._weights_key)
        self._preprocess_key = digest_of(spec.preprocess.changes())[:16]
        self._capitals: dict[str, bool] = {}
        self.mode = spec.modes()[0]

    @property
    def key(self) -> str:
        return digest_of([self._model_key, self._preprocess_key, self.mode, self._data_key])

    @property
    def is_renewed(self) -> bool:
        """Whether its cached vectors were set aside during this run."""
        return self._generation != self._first_generation

    def renew(self) -> None:
        """Set aside all the model's cached vectors and results, as it now gives other vectors than those."""
        self._cache.start_generation(self._weights_key, after=self._generation)
        self.follow_renewal()

    def follow_renewal(self) -> None:
        """Take up the model's newest generation, which another of its datasets may have started."""
        self._generation = self._cache.generation(self._weights_key)

    def contradicts(self, profile: Profile) -> bool:
        """Whether the loaded model has another curvature than its cached vectors go with."""
        known = self._cache.read_fact(self._model_key, "profile")
        return known is not None and not math.isclose(known["curvature"] or 0, profile.curvature or 0, rel_tol=1e-5)

    def image_store(self) -> EmbeddingStore:
        """The images' vectors, by content hash."""
        return self._cache.embeddings(self._model_key, "-".join(["images", *self.mode, self._preprocess_key]))

    def text_store(self) -> EmbeddingStore:
        """The prompts' vectors, by `prompt_key`."""
        return self._cache.embeddings(self._model_key, "texts")

    def warnings(self) -> list[str]:
        rendered = self.dataset.rendering_warnings(self.spec.preprocess.rendering())
        return [*super().warnings(), *rendered, *self.weights.warnings]

    def dependencies(self, unit: WorkUnit) -> list[str]:
        """Release 0.1.0 passed capitals on to every model, so the results that this changes have keys of their own."""
        if self.traits.lower_case and self._has_capitals(unit):
            return [*super().dependencies(unit), "lower case"]
        return super().dependencies(unit)

    def choose_mode(self, units: Sequence[WorkUnit]) -> None:
        """Take the mode in which most is cached, so that a rerun on other hardware loads no model."""

        def results(mode: Mode) -> int:
            self.mode = mode
            keys = [self.result_key(unit.cell, evaluation) for unit in units for evaluation in unit.evaluations]
            return sum(map(self._cache.has_result, keys))

        def vectors(mode: Mode) -> int:
            self.mode = mode
            return self.image_store().count(self.contents)

        counts = {mode: results(mode) for mode in self.spec.modes()}
        self.mode = max(counts, key=counts.__getitem__ if any(counts.values()) else vectors)

    def remember(self, profile: Profile) -> None:
        """Keep what the loaded model said of itself."""
        self._cache.write_fact(self._model_key, "profile", {"curvature": profile.curvature})
        keys = self.spec.model_dump(mode="json", exclude_defaults=True, exclude={"preprocess", "precision", "decoder"})
        self._cache.write_fact(self._model_key, "name", " ".join(map(str, keys.values())))

    def shortfall(self, units: Sequence[WorkUnit], *, force: bool, all_images: bool = False) -> Shortfall:
        """What the units need and the cache lacks; with `force`, all that they need. Equal images count once."""
        pooled = list(filter(self.needs_patches, units))
        reads_images = all_images or any(unit not in pooled or unit.cell.settings["feasibility"] for unit in units)
        rows = {content: row for row, content in enumerate(self.contents)} if reads_images else {}
        prompts = {prompt_key(prompt): prompt for prompt in sorted(map(self._as_asked, self.prompts(units)))}
        cached = set() if force else self.image_store().present(rows) | self.text_store().present(prompts)
        return Shortfall(
            [row for key, row in rows.items() if key not in cached],
            [prompt for key, prompt in prompts.items() if key not in cached],
            pooled,
            self._cache.read_fact(self._model_key, "profile") is None,
            force,
        )

    def count_lacking_prompts(self, units: Sequence[WorkUnit]) -> int:
        """Return about how many of the units' prompts have yet to be embedded, without reading any vector."""
        keys = {prompt_key(self._as_asked(prompt)) for prompt in self.prompts(units)}
        return len(keys) - self.text_store().count(keys)

    def embeddings(self) -> Embeddings:
        vectors = self.image_store().read(self.contents)
        if (profile := self._cache.read_fact(self._model_key, "profile")) is None:
            raise StorageError(f"{self._cache.root}: the cache was deleted or damaged during the run. Run again.")
        return Embeddings(self.dataset.labels, vectors, self.traits.geometry, profile["curvature"])

    def image_identities(self) -> Sequence[str]:
        return self.contents

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        return self.text_store().read([prompt_key(self._as_asked(prompt)) for prompt in prompts])

    def describe(self) -> dict[str, Any]:
        profile = self._cache.read_fact(self._model_key, "profile") or {}
        about = {"revision": self.weights.revision, "geometry": self.traits.geometry}
        return about | profile | self.mode._asdict()

    def _has_capitals(self, unit: WorkUnit) -> bool:
        """Whether any prompt of a unit has a capital. An open world's prompts are many, so the answer is kept."""
        key = digest_of([unit.cell.definition, [evaluation.definition for evaluation in unit.evaluations]])
        if key not in self._capitals:
            worded = self.wording(unit).values()
            self._capitals[key] = any(prompt != prompt.lower() for _, prompts in worded for prompt in prompts)
        return self._capitals[key]

    def _as_asked(self, prompt: str) -> str:
        """Return a prompt as the model is given it, which is also the text that its vector is cached under."""
        return prompt.lower() if self.traits.lower_case else prompt

    @property
    def _model_key(self) -> str:
        return digest_of([self._weights_key, self._generation]) if self._generation else self._weights_key

    @cached_property
    def _data_key(self) -> str:
        return digest_of([self.contents, self.dataset.labels_key])
