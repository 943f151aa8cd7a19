"""The place in the cache where one model's vectors are kept, whichever dataset or folder the images come from."""

import math
from collections.abc import Collection
from typing import Any

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Mode, Profile, are_same_probes
from tasks.study.features import layer_name
from tasks.study.versions import EMBEDDING_VERSION


class ModelCache:
    """The cached vectors of one model. `preprocess_key` is the hash of the user's changes to its preprocessing."""

    def __init__(self, spec: EncoderSpec, weights: Weights, cache: Cache) -> None:
        self._spec, self._cache, self.modes = spec, cache, spec.modes()
        self._weights_key = digest_of([EMBEDDING_VERSION, spec.encoder, dict(weights.identity)])
        self._generation = self._first_generation = cache.generation(self._weights_key)
        self.preprocess_key = digest_of(spec.preprocess.changes())[:16]

    @property
    def key(self) -> str:
        """The hash of the model's weights and of its current generation."""
        return digest_of([self._weights_key, self._generation]) if self._generation else self._weights_key

    @property
    def is_renewed(self) -> bool:
        """Whether the model moved to a new generation during this run, which set its cached vectors aside."""
        return self._generation != self._first_generation

    def renew(self) -> None:
        """Start a new generation, which sets aside the cached vectors and results of a model that has changed."""
        self._cache.start_generation(self._weights_key, after=self._generation)
        self.follow_renewal()

    def follow_renewal(self) -> None:
        """Switch to the model's newest generation, which the source of another dataset may have started."""
        self._generation = self._cache.generation(self._weights_key)

    def image_store(self, mode: Mode, layer: int | None = None) -> EmbeddingStore:
        """Return the store of the output's image vectors, or of one layer's. It is keyed by the images' content."""
        name = layer_name(layer) if layer else "images"
        return self._cache.embeddings(self.key, "-".join([name, *mode, self.preprocess_key]))

    def image_stores(self, mode: Mode) -> dict[int | None, EmbeddingStore]:
        """Return the store for each of the `Embedded.parts` that the model gives for an image."""
        return {layer: self.image_store(mode, layer) for layer in (None, *self._spec.layers)}

    def fullest_mode(self, keys: Collection[str]) -> Mode:
        """Return the mode in which most of some images are cached. The more exact one wins a tie."""
        return max(self.modes, key=lambda mode: self.image_store(mode).count(keys))

    def text_store(self) -> EmbeddingStore:
        """Return the store of the model's prompt vectors. It is keyed by the hash of each prompt."""
        return self._cache.embeddings(self.key, "texts")

    def profile(self) -> dict[str, Any] | None:
        """Return the facts that `remember` stored about the loaded model, or None."""
        return self._cache.read_fact(self.key, "profile")

    def contradicts(self, profile: Profile) -> bool:
        """Return whether the loaded model's curvature differs from the curvature stored with its cached vectors."""
        known = self.profile()
        return known is not None and not math.isclose(known["curvature"] or 0, profile.curvature or 0, rel_tol=1e-5)

    def probe(self) -> list[float] | None:
        """Return the `Profile.probe` of the cached vectors. If they have one, only loading can vouch for them."""
        return self._cache.read_fact(self.key, "probe")

    def renew_if_changed(self, profile: Profile) -> bool:
        """Start a new generation if the loaded model's probe is not that of the cached vectors, and say whether."""
        self.follow_renewal()
        if has_changed := not are_same_probes(self.probe(), profile.probe):
            self.renew()
        return has_changed

    def remember(self, profile: Profile) -> None:
        """Cache the loaded model's curvature and probe, and a readable name for the model."""
        self._cache.write_fact(self.key, "profile", {"curvature": profile.curvature})
        if profile.probe and not self.probe():
            self._cache.write_fact(self.key, "probe", profile.probe)
        others = ("preprocess", "precision", "decoder", "layers")
        words = [str(value) for key, value in self._spec.definition().items() if key not in others]
        self._cache.write_fact(self.key, "name", " ".join(words))
