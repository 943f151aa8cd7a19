"""The source for a model that orch runs: an encoder computes the vectors, and the embedding cache stores them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.images_read import Milestone, Readers, embedding_order, readers_of, rows_read
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.images import ImageSet
from orchestrator.sources.model_cache import ModelCache
from orchestrator.sources.pixel_range import as_stored_warnings, rendering_for
from tasks.account import Item, unused_lines
from tasks.atomic import StorageError
from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Mode
from tasks.study.settings import Evaluation

_WITNESSES = 8  # how many cached images `--force` embeds again, if its cells read none


@dataclass(frozen=True)
class Shortfall:
    """The work for which a model has to be loaded, because the cache cannot supply it.

    Attributes:
        read: The dataset rows of the images whose vectors are needed, whether or not they are cached.
        rows: The dataset rows of the images to embed, in the order in which to embed them.
        milestones: The work units that can run before all those images are embedded.
        prompts: The prompts to embed, in sorted order.
        pooled: The work units that pool image patch embeddings, which are never cached.
        profile: Whether the cache lacks the model's profile, or the profile has to be checked.
        forced: Whether cached images and prompts are included too, as `--force` asks.
    """

    read: Sequence[int]
    rows: list[int]
    milestones: list[Milestone]
    prompts: list[str]
    pooled: list[WorkUnit]
    profile: bool
    forced: bool

    def __bool__(self) -> bool:
        return bool(self.rows or self.prompts or self.pooled or self.profile)


def model_key(spec: EncoderSpec, identity: Mapping[str, Any]) -> str:
    """Return the hash of an encoder's kind, weights and preprocessing."""
    return digest_of([spec.encoder, dict(identity), spec.preprocess.changes()])


def prompt_key(prompt: str) -> str:
    """Return a prompt's key in the embedding cache."""
    return digest_bytes(prompt.encode(errors="backslashreplace"))


class EncodedSource(Source):
    """The embeddings of one dataset by a model that orch runs.

    All the image vectors are computed in one `mode` (precision and image decoder) and with one `rendering`. `contents`
    holds each image's key in the embedding cache, and `cached` is the model's place there.
    """

    dataset: ImageSet

    def __init__(self, spec: EncoderSpec, weights: Weights, dataset: ImageSet, cache: Cache) -> None:
        super().__init__(dataset, weights.traits)
        self.spec, self.weights, self._cache = spec, weights, cache
        self.rendering = rendering_for(dataset, spec.preprocess.rendering())
        self.contents = dataset.keys(self.rendering)
        self.cached = ModelCache(spec, weights, cache)
        self._data_keys: dict[str, str] = {}
        self.mode, self.is_in_doubt = spec.modes()[0], self.cached.probe() is not None

    def key_with(self, labels_key: str) -> str:
        if labels_key not in self._data_keys:
            self._data_keys[labels_key] = digest_of([self.contents, labels_key])
        return digest_of([self.cached.key, self.cached.preprocess_key, self.mode, self._data_keys[labels_key]])

    @property
    def pass_key(self) -> str:
        """The hash of what determines the image tower's forward pass. Models that differ in pooling alone share it."""
        identity = {name: value for name, value in self.weights.identity.items() if name != "pooling"}
        return digest_of([self.spec.encoder, identity, self.cached.preprocess_key, self.spec.modes()])

    def pools_otherwise(self, other: "EncodedSource") -> bool:
        """Return whether two models with the same `pass_key` differ in their pooling."""
        return self.weights.identity.get("pooling") != other.weights.identity.get("pooling")

    def image_store(self, layer: int | None = None) -> EmbeddingStore:
        """Return the store of the output's image vectors, or of one layer's, in the current mode."""
        return self.cached.image_store(self.mode, layer)

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        return rows_read(units, self.dataset.labels, self.traits)

    def count_lacking_images(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' images have yet to be embedded, without reading any vector."""
        keys = {self.contents[row] for row in self.rows_of(units)}
        return len(keys) - min(self.image_store(layer).count(keys) for layer in (None, *self.layers_of(units)))

    def model_key(self) -> str:
        return model_key(self.spec, self.weights.identity)

    def account(self) -> Sequence[Item]:
        return [*super().account(), *self.weights.account]

    def unused(self) -> list[str]:
        lines = unused_lines(self.weights.account)
        return [*super().unused(), *(f"Not used of the model's folder: {line}" for line in lines)]

    def warnings(self) -> list[str]:
        return [*super().warnings(), *as_stored_warnings(self.dataset, self.rendering), *self.weights.warnings]

    def dependencies(self, unit: WorkUnit) -> list[str]:
        is_lower_case = self.traits.lower_case and unit.cell.prompts is not None
        return [*super().dependencies(unit), *(["prompts in lower case"] if is_lower_case else [])]

    def choose_mode(self, planned: Sequence[WorkUnit], selected: Sequence[WorkUnit]) -> None:
        """Select the mode in which the cache leaves the least to do, so that a rerun on other hardware loads no model.

        Above all, the `selected` work units should need no new image. Next comes a mode on which results rest, and
        among those the one in which the `planned` work units lack the fewest images.
        """
        wanted = {(unit.cell.id, each): (unit.cell, each) for unit in planned for each in unit.evaluations}
        missing: dict[Mode, set[tuple[str, Evaluation]]] = {}
        for mode in self.cached.modes:
            self.mode = mode
            missing[mode] = {name for name in wanted if not self._cache.has_result(self.result_key(*wanted[name]))}
            if wanted and not missing[mode]:
                return
        used = {mode for mode in missing if len(missing[mode]) < len(wanted)}

        def images_lacking(units: Sequence[WorkUnit]) -> int:
            due = missing[self.mode]
            return self.count_lacking_images([u for u in units if any((u.cell.id, e) in due for e in u.evaluations)])

        def cost(mode: Mode) -> tuple[int, ...]:
            self.mode = mode
            return images_lacking(selected) > 0, mode not in used, images_lacking(planned), len(missing[mode])

        fullest = self.cached.fullest_mode(self.contents)
        modes = [mode for mode in missing if mode in used or mode == fullest]
        self.mode = min(modes, key=cost) if len(modes) > 1 else fullest

    def adopt_mode(self, mode: Mode) -> bool:
        """Switch to another mode if the cache has more images in that one, and return whether the mode changed."""
        if self.cached.image_store(mode).count(self.contents) <= self.image_store().count(self.contents):
            return False
        self.mode = mode
        return True

    def shortfall(self, units: Sequence[WorkUnit], *, force: bool, all_images: bool = False) -> Shortfall:
        """Return what the work units need and the cache lacks or, with `force`, everything that they need.

        Images with equal content count once. With `all_images`, every image's output and layers are needed even if no
        work unit reads them.
        """
        groups = readers_of(units, self.dataset.labels, self.traits)
        if all_images:
            groups = [Readers([], np.ones(len(self.contents), bool))]
        read = np.flatnonzero(np.any([group.mask for group in groups], axis=0)).tolist()
        prompts = {prompt_key(prompt): prompt for prompt in sorted(map(self._model_input, self.prompts(units)))}
        cached = set[str]()
        if not force:
            layers = self.traits.layers if all_images else self.layers_of(units)
            keys = {self.contents[row] for row in read}
            cached = set.intersection(*(self.image_store(layer).present(keys) for layer in (None, *layers)))
            cached |= self.cached.text_store().present(prompts)
        rows, milestones = embedding_order(groups, self.contents, cached)
        if force and rows:
            rows += self._witnesses(rows)
        # Under `force`, a later image may yet show that the model has changed, so no cell starts early.
        early = [] if force else milestones
        lacking_prompts = [prompt for key, prompt in prompts.items() if key not in cached]
        pooled = list(filter(self.needs_patches, units))
        lacks_profile = self.is_in_doubt or self.cached.profile() is None
        return Shortfall(read, rows, early, lacking_prompts, pooled, lacks_profile, force)

    def count_lacking_prompts(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' prompts have yet to be embedded, without reading any vector."""
        keys = {prompt_key(self._model_input(prompt)) for prompt in self.prompts(units)}
        return len(keys) - self.cached.text_store().count(keys)

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        wanted = set(range(len(self.contents)) if rows is None else rows)
        keys = [key if row in wanted else None for row, key in enumerate(self.contents)]
        vectors = self.image_store().read(keys)
        if (profile := self.cached.profile()) is None:
            raise StorageError(f"{self._cache.root}: the cache was deleted or damaged during the run. Run again.")
        inner = {layer: self.image_store(layer).read(keys) for layer in layers}
        return Embeddings(self.dataset.labels, vectors, self.traits.geometry, profile["curvature"], inner)

    def image_identities(self) -> Sequence[str]:
        return self.contents

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        return self.cached.text_store().read([prompt_key(self._model_input(prompt)) for prompt in prompts])

    def describe(self) -> dict[str, Any]:
        profile = self.cached.profile() or {}
        about: dict[str, Any] = {"revision": self.weights.revision, "geometry": self.traits.geometry}
        if self.rendering.pixel_range and any(self.dataset.ranges):
            about["pixel_range"] = list(self.rendering.pixel_range)
        return about | profile | self.mode._asdict()

    def _witnesses(self, rows: Sequence[int]) -> list[int]:
        """Return a few cached images' rows, unless `rows` has one. Embedding them shows if the model has changed."""
        present = self.image_store().present(self.contents)
        if any(self.contents[row] in present for row in rows):
            return []
        return list({key: row for row, key in enumerate(self.contents) if key in present}.values())[:_WITNESSES]

    def _model_input(self, prompt: str) -> str:
        """Return a prompt as the model receives it. The prompt's vector is cached under this text too."""
        return prompt.lower() if self.traits.lower_case else prompt
