"""The source for a model that orch runs: an encoder computes the vectors, and the embedding cache stores them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.images_read import Readers, readers_of, rows_read
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.model_cache import (
    ModelCache,
    as_stored_warnings,
    deep_ranges,
    image_key,
    precisions_of,
    rendering_for,
)
from tasks.atomic import StorageError
from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Weights


@dataclass(frozen=True)
class CacheMisses:
    """What one subject's work units need from the loaded model. It is false if the cache has all that they need.

    Attributes:
        readers: The work units, grouped by the images that they read.
        images: The keys of the images to embed.
        prompts: The prompts to embed, by key, in sorted order.
        pooled: The work units that pool image patch embeddings, which are never cached.
        forced: Whether the images and prompts are to be embedded even if they are cached, as `--force` asks.
    """

    subject: Subject
    source: "EncodedSource"
    readers: Sequence[Readers]
    images: set[str]
    prompts: Mapping[str, str]
    pooled: Sequence[WorkUnit]
    forced: bool

    def __bool__(self) -> bool:
        return bool(self.images or self.prompts or self.pooled) or self.source.cached.profile() is None


def model_key(spec: EncoderSpec, identity: Mapping[str, Any]) -> str:
    """Return the hash of an encoder's kind, weights and preprocessing."""
    return digest_of([spec.encoder, dict(identity), spec.preprocess.changes()])


def prompt_key(prompt: str) -> str:
    """Return a prompt's key in the embedding cache."""
    return digest_bytes(prompt.encode(errors="backslashreplace"))


class EncodedSource(Source):
    """The embeddings of one dataset by a model that orch runs.

    Attributes:
        rendering: How its image files become pictures.
        contents: Each image's key in the embedding cache.
        cached: The model's place in that cache, which `fix_key` chooses.
    """

    cached: ModelCache

    def __init__(self, spec: EncoderSpec, weights: Weights, dataset: Dataset, cache: Cache) -> None:
        super().__init__(dataset, weights.traits, cache)
        self.spec, self.weights, self.rendering = spec, weights, rendering_for(dataset, spec.preprocess.rendering())
        self.model_account = {"the model's folder": weights.account}
        self.contents = [image_key(digest, dataset.facts[digest].quirks, self.rendering) for digest in dataset.digests]
        self._data_keys: dict[str, str] = {}

    def fix_key(self, planned: Sequence[WorkUnit], selected: Sequence[WorkUnit], *, on_gpu: bool, force: bool) -> None:
        """Choose the precision, and with it every cache key. This is done before any work.

        It is this machine's usual one, unless the cache has every image that the `selected` work units need in the
        other, as after a run on other hardware. If it has both, the one that serves the `planned` work units wins.
        """

        def merit(cached: ModelCache) -> tuple[bool, ...]:
            self.cached = cached
            due = [unit for unit in planned if not self.has_results(unit)]
            if due and self.count_lacking_images([unit for unit in selected if not self.has_results(unit)]):
                return ()
            return not self.count_lacking_images(due), len(due) < len(planned)

        usual, *others = (
            ModelCache(self.spec, self.weights, self.cache, each) for each in precisions_of(self.spec, on_gpu=on_gpu)
        )
        self.cached = usual if force and selected else max([usual, *others], key=merit)

    def key_with(self, labels_key: str) -> str:
        if labels_key not in self._data_keys:
            self._data_keys[labels_key] = digest_of([self.contents, labels_key])
        *mode, preprocess = self.cached.image_key
        return digest_of([self.cached.key, preprocess, mode, self._data_keys[labels_key]])

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        return rows_read(units, self.dataset.labels, self.traits)

    def count_lacking_images(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' images have yet to be embedded, without reading any vector."""
        keys = {self.contents[row] for row in self.rows_of(units)}
        return len(keys) - min(self.cached.image_store(layer).count(keys) for layer in (None, *self.layers_of(units)))

    def model_key(self) -> str:
        return model_key(self.spec, self.weights.identity)

    def warnings(self) -> list[str]:
        return [*super().warnings(), *as_stored_warnings(self.dataset, self.rendering), *self.weights.warnings]

    def dependencies(self, unit: WorkUnit) -> list[str]:
        is_lower_case = self.traits.lower_case and unit.cell.prompts is not None
        return [*super().dependencies(unit), *(["prompts in lower case"] if is_lower_case else [])]

    def misses(self, units: Sequence[WorkUnit], *, force: bool, all_images: bool = False) -> CacheMisses:
        """Return what the work units need and the cache lacks or, with `force`, everything that they need.

        With `all_images`, every image's output and layers are needed even if no work unit reads them, and no patches.
        """
        readers, layers = readers_of(units, self.dataset.labels, self.traits), self.layers_of(units)
        pooled = list(filter(self.needs_patches, units))
        if all_images:
            readers, layers, pooled = [Readers([], np.ones(len(self.contents), bool))], list(self.traits.layers), []
        images = {self.contents[row] for group in readers for row in np.flatnonzero(group.mask).tolist()}
        prompts = {prompt_key(prompt): prompt for prompt in sorted(map(self._model_input, self.prompts(units)))}
        if not force:
            images -= set.intersection(*(self.cached.image_store(layer).present(images) for layer in (None, *layers)))
            cached = self.cached.text_store().present(prompts)
            prompts = {key: prompt for key, prompt in prompts.items() if key not in cached}
        return CacheMisses(units[0].cell.subject, self, readers, images, prompts, pooled, force)

    def count_lacking_prompts(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' prompts have yet to be embedded, without reading any vector."""
        keys = {prompt_key(self._model_input(prompt)) for prompt in self.prompts(units)}
        return len(keys) - self.cached.text_store().count(keys)

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        wanted = set(range(len(self.contents)) if rows is None else rows)
        keys = [key if row in wanted else None for row, key in enumerate(self.contents)]
        vectors = self.cached.image_store().read(keys)
        if (profile := self.cached.profile()) is None:
            raise StorageError(f"{self.cache.root}: the cache was deleted or damaged during the run. Run again.")
        inner = {layer: self.cached.image_store(layer).read(keys) for layer in layers}
        return Embeddings(self.dataset.labels, vectors, self.traits.geometry, profile["curvature"], inner)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        return self.cached.text_store().read([prompt_key(self._model_input(prompt)) for prompt in prompts])

    def describe(self) -> dict[str, Any]:
        profile = self.cached.profile() or {}
        about: dict[str, Any] = {"revision": self.weights.revision, "geometry": self.traits.geometry}
        if self.rendering.pixel_range and deep_ranges(self.dataset):
            about["pixel_range"] = list(self.rendering.pixel_range)
        decoder = "uint8" if self.spec.decoder == "uint8" else "pil"
        return about | profile | {"precision": self.cached.precision, "decoder": decoder}

    def _model_input(self, prompt: str) -> str:
        """Return a prompt as the model receives it. The prompt's vector is cached under this text too."""
        return prompt.lower() if self.traits.lower_case else prompt
