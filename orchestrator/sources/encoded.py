"""The source for a model that orch runs: an encoder computes the vectors, and the embedding cache stores them.

A fitted file records its encoder by the same keys, so that exactly that encoder can be found again.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache as memoised
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.keys import digest_bytes, digest_of, read_checked_json, write_checked_json
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.planning.images_read import Readers, readers_of, rows_read
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sweepfile.document import SweepDocument, apply_override
from orchestrator.sweepfile.load import validate
from tasks.atomic import StorageError
from tasks.datasets.labels import SPLITS, Split
from tasks.embeddings import Embeddings
from tasks.encoders.base import EncoderSpec, Lookup, ModelSpec, Weights
from tasks.encoders.interface import Part, Profile, same_fingerprint
from tasks.encoders.plugin import PluginSpec
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.images.decoding import PixelRange, Quirk, Rendering, covering_range, without_outliers
from tasks.migration import identity_as_fitted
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
        self._fingerprint_name = f"fingerprint-{self.image_key[-1]}"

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
        self._cache.write_fact(self.key, self._fingerprint_name, self.fingerprint() or profile.fingerprints[part])
        self._cache.write_fact(self.key, "unhashed", profile.has_unhashed_weights)
        self._cache.write_fact(self.key, "name", name)
        self._cache.write_fact(self.key, "profile", {"curvature": profile.curvature})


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
        self._data_key = memoised(lambda labels_key: digest_of([self.contents, labels_key]))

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

        precisions = precisions_of(self.spec, on_gpu=on_gpu)
        caches = [ModelCache(self.spec, self.weights, self.cache, precision) for precision in precisions]
        self.cached = caches[0] if force and selected else max(caches, key=merit)

    def key_with(self, labels_key: str) -> str:
        *mode, preprocess = self.cached.image_key
        return digest_of([self.cached.key, preprocess, mode, self._data_key(labels_key)])

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        return rows_read(units, self.dataset.labels, self.traits)

    def count_lacking_images(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' images have yet to be embedded, without reading any vector."""
        keys = {self.contents[row] for row in self.rows_of(units)}
        return len(keys) - min(self.cached.image_store(layer).count(keys) for layer in (None, *self.layers_of(units)))

    def model_key(self) -> str:
        return model_key(self.spec, self.weights.identity)

    def warnings(self) -> list[str]:
        warnings = super().warnings()
        if self.rendering.as_stored and (deep := [values for _, values in deep_ranges(self.dataset)]):
            low, high = scale = covering_range(deep)  # `as_stored` scales by the range of the pixels' type
            if low != 0 or not any(white / 4 < high <= white for white in (1, 255, 65535)):
                warnings.append(
                    f"dataset {self.dataset.name!r} has {counted(len(deep), 'image')} of more than 8 bits with values "
                    f"in {scale}. `as_stored` leaves them nearly black or flat."
                )
        return [*warnings, *self.weights.warnings]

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
        prompts = dict(sorted(self._keyed(self.prompts(units)), key=lambda keyed: keyed[1]))
        if not force:
            images -= set.intersection(*(self.cached.image_store(layer).present(images) for layer in (None, *layers)))
            cached = self.cached.text_store().present(prompts)
            prompts = {key: prompt for key, prompt in prompts.items() if key not in cached}
        return CacheMisses(units[0].cell.subject, self, readers, images, prompts, pooled, force)

    def count_lacking_prompts(self, units: Sequence[WorkUnit]) -> int:
        """Estimate how many of the work units' prompts have yet to be embedded, without reading any vector."""
        keys = dict(self._keyed(self.prompts(units)))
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
        return self.cached.text_store().read([key for key, _ in self._keyed(prompts)])

    def describe(self) -> dict[str, Any]:
        profile = self.cached.profile() or {}
        about: dict[str, Any] = {"revision": self.weights.revision, "geometry": self.traits.geometry}
        if self.rendering.pixel_range and deep_ranges(self.dataset):
            about["pixel_range"] = list(self.rendering.pixel_range)
        decoder = "uint8" if self.spec.decoder == "uint8" else "pil"
        return about | profile | {"precision": self.cached.precision, "decoder": decoder}

    def _keyed(self, prompts: Iterable[str]) -> list[tuple[str, str]]:
        """Return each prompt's key in the embedding cache, with the prompt as the model receives it."""
        texts = map(str.lower, prompts) if self.traits.lower_case else prompts
        return [(digest_bytes(text.encode(errors="backslashreplace")), text) for text in texts]


def describe_encoder(spec: ModelSpec, source: Source) -> dict[str, Any]:
    """Return the JSON values that identify an encoder in a fitted file.

    A plug-in's folder is recorded in the user's cache instead, because a fitted file must not choose what code runs.
    """
    described = {"spec": spec.definition(), **source.describe()}
    if key := source.model_key():
        described["key"] = key
    if isinstance(source, EncodedSource):
        if fingerprint := source.cached.fingerprint():
            described["probe"] = fingerprint
        if pixel_range := described.get("pixel_range"):  # new images must be scaled as the training images were
            described["spec"].setdefault("preprocess", {})["pixel_range"] = pixel_range
        if "commit" in source.weights.identity:
            described["spec"]["revision"] = source.weights.identity["commit"]
        if source.weights.identity.get("pooling") == "auto":
            described["spec"]["pooling"] = "auto"
        if isinstance(spec, PluginSpec):
            write_checked_json(_note_path(described["key"], described["spec"]["encoder"]), str(spec.folder))
    return described


def find_encoder(
    file: Path, described: Mapping[str, Any], cache: Cache, overrides: Sequence[str], plugins: Path | None
) -> tuple[EncoderSpec, Weights]:
    """Return the spec and the weights of the encoder that the fitted `file` was made with.

    Args:
        file: The fitted file, for error messages.
        described: The values that `describe_encoder` returned for the file.
        cache: The cache of file hashes and downloads.
        overrides: `KEY=VALUE` changes to the encoder's spec.
        plugins: The folder of the encoder's plug-in. The default is the folder that `describe_encoder` recorded.

    Raises:
        InputError: If the encoder cannot be found, or its weights, code or preprocessing differ.
    """
    refusal = f"{file} names no encoder that can be run. Give an .npz file of embeddings in place of images."
    if "key" not in described or described["spec"]["encoder"] == "precomputed" or "${" in json.dumps(described["spec"]):
        raise InputError(refusal)
    code = plugins or Path(read_checked_json(_note_path(described["key"], described["spec"]["encoder"])) or "")
    # In a fitted file, a backbone's pooling is the class token unless it is named.
    entry = ({"pooling": "cls"} if described["spec"]["encoder"] == "transformers" else {}) | described["spec"]
    document = SweepDocument(file, {"models": {"encoder": entry}, "datasets": {"none": {"format": "shapes"}}})
    for option in overrides:
        apply_override(document, f"models.encoder.{option}")
    spec = validate(document, Path.cwd(), code.absolute()).models["encoder"]
    if isinstance(spec, PluginSpec) and not (plugins or code.is_absolute()):
        raise InputError(
            f"{file} needs the plug-in {spec.encoder}. If you trust that code, name its folder with --plugins."
        )
    if not isinstance(spec, EncoderSpec):
        raise InputError(refusal)
    try:
        weights = spec.identify(Lookup(cache.file_digest, cache.downloads, online=True))
    except WeightsError as error:
        raise InputError(f"{file}: {error} Here, that is --set KEY=VALUE.") from None
    identity = identity_as_fitted(described, weights.identity, getattr(spec, "options", {}))
    if described["key"] != model_key(spec, identity):
        advice = "Point --set at the same ones, or fit again."
        if isinstance(spec, PluginSpec):
            advice += " A folder that the plug-in writes into must be listed under `unhashed`."
        raise InputError(
            f"{file} was fitted with other weights, code or preprocessing ({described['revision']}) than are here "
            f"({weights.revision}). {advice}"
        )
    return spec, weights


def note_method_folder(plugin: Mapping[str, Any], folder: Path) -> None:
    """Record in the user's cache where the code of a fitted method of theirs lies."""
    write_checked_json(_note_path(plugin["digest"], plugin["reference"]), str(folder))


def noted_method_folder(plugin: Mapping[str, Any]) -> Path | None:
    """Return the folder that `note_method_folder` recorded for the entry `plugin` of a fitted file, if any."""
    folder = read_checked_json(_note_path(plugin["digest"], plugin["reference"]))
    return Path(folder) if folder else None


def _note_path(key: str, reference: str) -> Path:
    """Return the path of the cache file that records the folder of a plug-in."""
    return Cache(cache_folder()).plugins / digest_of([key, reference])[:32]
