"""The place in the cache where one model's vectors are kept, whichever dataset or folder the images come from."""

import math
from typing import Any

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Part, Profile, same_fingerprint
from tasks.errors import WeightsError
from tasks.study.features import layer_name
from tasks.study.versions import EMBEDDING_VERSION, UINT8_VERSION


def precisions_of(spec: EncoderSpec, *, on_gpu: bool) -> list[str]:
    """Return the precisions whose cached vectors a model may use. New vectors are computed in the first."""
    if spec.precision != "auto":
        return [spec.precision]
    return ["float16", "float32"] if on_gpu else ["float32", "float16"]


class ModelCache:
    """The cached vectors of one model in one precision. Its keys never change.

    Attributes:
        key: The hash of the model's weights and generation. A model that has changed starts a new generation.
        image_key: What else determines its image vectors: the precision, the decoder and the user's `preprocess`.
    """

    def __init__(self, spec: EncoderSpec, weights: Weights, cache: Cache, precision: str) -> None:
        self._spec, self._cache, self.precision = spec, cache, precision
        self._weights_key = digest_of([EMBEDDING_VERSION, spec.encoder, dict(weights.identity)])
        self._generation = cache.generation(self._weights_key)
        self.key = digest_of([self._weights_key, self._generation]) if self._generation else self._weights_key
        decoder = f"uint8.{UINT8_VERSION}" if spec.decoder == "uint8" else "pil"
        self.image_key = precision, decoder, digest_of(spec.preprocess.changes())[:16]

    def image_store(self, layer: int | None = None) -> EmbeddingStore:
        """Return the store of the output's image vectors, or of one layer's. It is keyed by the images' content."""
        return self._cache.embeddings(self.key, "-".join([layer_name(layer) if layer else "images", *self.image_key]))

    def text_store(self) -> EmbeddingStore:
        """Return the store of the model's prompt vectors. It is keyed by the hash of each prompt."""
        return self._cache.embeddings(self.key, "texts")

    def profile(self) -> dict[str, Any] | None:
        """Return the facts that `remember` stored about the loaded model, or None."""
        return self._cache.read_fact(self.key, "profile")

    def fingerprint(self) -> list[float] | None:
        """Return the fingerprint of the model that gave the cached vectors, if it is known."""
        return self._cache.read_fact(self.key, self._fingerprint_name) or self._cache.read_fact(self.key, "probe")

    def is_in_doubt(self) -> bool:
        """Return whether the key leaves out some weights, so that only loading the model can vouch for the cache."""
        return any(self._cache.read_fact(self.key, name) for name in ("unhashed", "probe"))

    def contradicts(self, profile: Profile, part: Part) -> bool:
        """Return whether a loaded model, whose output is `part`, is not the one that gave the cached vectors."""
        fingerprint, known = self.fingerprint(), self.profile()
        if known and not math.isclose(known["curvature"] or 0, profile.curvature or 0, rel_tol=1e-5):
            return True
        return fingerprint is not None and not same_fingerprint(fingerprint, profile.fingerprints[part])

    def set_aside(self) -> None:
        """Start the model's next generation. A `ModelCache` that is made afterwards has no vectors and no results."""
        self._cache.start_generation(self._weights_key, after=self._generation)

    def remember(self, profile: Profile, part: Part) -> None:
        """Cache a loaded model's curvature, fingerprint and name. Call this before storing any of its vectors.

        Raises:
            WeightsError: If the model `contradicts` the cache.
        """
        if self.contradicts(profile, part):
            raise WeightsError(
                "it gives other vectors than the cache holds, as after an upgrade of its library. Run again with "
                "--force, which sets those aside."
            )
        others = ("preprocess", "precision", "decoder", "layers")
        name = " ".join(str(value) for key, value in self._spec.definition().items() if key not in others)
        facts = {
            self._fingerprint_name: self.fingerprint() or profile.fingerprints[part],
            "unhashed": profile.has_unhashed_weights,
            "name": name,
            "profile": {"curvature": profile.curvature},
        }
        for fact, value in facts.items():
            self._cache.write_fact(self.key, fact, value)

    @property
    def _fingerprint_name(self) -> str:
        return f"fingerprint-{self.image_key[-1]}"
