"""The keys under which a model's vectors are cached: each image's, and the model's own."""

import math
from dataclasses import replace
from typing import Any

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.sources.dataset import Dataset
from tasks.datasets.labels import SPLITS, Split
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import Part, Profile, same_fingerprint
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.images.decoding import PixelRange, Quirk, Rendering, covering_range, without_outliers
from tasks.study.choices import layer_name
from tasks.study.settings import EMBEDDING_VERSION, UINT8_VERSION

_MOST_LOST = 0.1  # the share of a split's deep images that a chosen scale may lose; a few may be blank or faulty


def image_key(content: str, quirks: Quirk, rendering: Rendering) -> str:
    """Return an image's key in the embedding cache: its `content` hash, with any effect that `rendering` has."""
    effect = rendering.effect_on(quirks)
    return digest_of([content, effect]) if effect else content


def deep_ranges(dataset: Dataset, split: Split | None = None) -> list[tuple[str, PixelRange]]:
    """Return the name and the range of values of each image that has more than 8 bits, in one split or in all."""
    rows = dataset.labels.rows(split).tolist() if split else range(len(dataset.digests))
    ranges = ((row, dataset.facts[dataset.digests[row]].pixel_range) for row in rows)
    return [(dataset.manifest.images[row], values) for row, values in ranges if values]


def rendering_for(dataset: Dataset, asked: Rendering) -> Rendering:
    """Return the rendering that was `asked` for, with the one scale for the dataset's deep images if it needs one.

    The scale suits the training images. If orch makes the split, it suits them all, so that every seed shares it.

    Raises:
        InputError: If the scale loses many images of a split.
    """
    if asked.as_stored or asked.pixel_range or not (deep := deep_ranges(dataset)):
        return asked
    fitted = dataset.originals()[0]
    trained = deep_ranges(fitted, None if fitted.manifest.made_split else "train") or deep
    scale = covering_range(without_outliers([values for _, values in trained]))
    for split in SPLITS:
        ranges = deep_ranges(dataset, split)
        lost = [f"{name} has {values}" for name, values in ranges if scale.loses(values)]
        if len(lost) > _MOST_LOST * len(ranges):
            raise InputError(
                f"dataset {dataset.name!r}: its images of more than 8 bits share one scale, {scale}, which leaves "
                f"{counted(len(lost), f'{split} image')} black or mostly cut off. Convert the images to the same "
                "units, or give the values for black and white in the model's entry, as in `preprocess: "
                f"{{pixel_range: {covering_range([values for _, values in deep])}}}`:{first_few(lost, limit=5)}"
            )
    return replace(asked, pixel_range=scale)


def as_stored_warnings(dataset: Dataset, rendering: Rendering) -> list[str]:
    """Return a warning if `as_stored` scales deep images by the range of a type of which they use little."""
    if not rendering.as_stored or not (deep := [values for _, values in deep_ranges(dataset)]):
        return []
    low, high = scale = covering_range(deep)
    if low == 0 and any(white / 4 < high <= white for white in (1, 255, 65535)):
        return []
    return [
        f"dataset {dataset.name!r} has {counted(len(deep), 'image')} of more than 8 bits with values in {scale}. "
        "`as_stored` leaves them nearly black or flat."
    ]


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
