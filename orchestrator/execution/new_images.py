"""Embedding images that are in no dataset, for `orch predict`, `orch search` and Python. This needs no Ray."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from orchestrator import events
from orchestrator.cache.files import Check, HashedFile
from orchestrator.cache.store import cache_folder, writable_cache
from orchestrator.events import Display
from orchestrator.execution.backend import Images, Notices
from orchestrator.execution.batches import embed_images, lacking_of, outputs_of
from orchestrator.execution.local import LocalEncoders
from orchestrator.execution.networks import Network
from orchestrator.sources.encoded import ModelCache, find_encoder, image_key, noted_method_folder, precisions_of
from orchestrator.termination import run_cancellable
from tasks.datasets.files import walk
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.interface import same_fingerprint
from tasks.encoders.precomputed import SUFFIXES, EmbeddingFile
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.hardware.cards import find_cards
from tasks.images.decoding import PixelRange, Rendering, is_image
from tasks.likeness import Typical
from tasks.model.fitted_model import Vectors, load_fitted
from tasks.study.choices import layer_number

_IMAGES_AT_ONCE = 32_768
_SIXTEEN_BITS = PixelRange(0.0, 65535.0)  # the scale for deep images if the fitted file has none


class NewImages:
    """The vectors of new images for the fitted file at `path`. Its encoder is loaded once, when it is first needed.

    `Labeller` explains the arguments.

    Attributes:
        flaws: A line for each selected image that could not be used.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        cache: str | Path | None = None,
        overrides: Sequence[str] = (),
        plugins: str | Path | None = None,
        same_model: bool = False,
    ) -> None:
        self.path, self._overrides, self._same_model = Path(path).expanduser(), overrides, same_model
        self._plugins, stack = Path(plugins).expanduser() if plugins else None, ExitStack()
        weakref.finalize(self, stack.close)
        with events.listening(Display(quiet=True)):
            self._cache = stack.enter_context(writable_cache(cache_folder(str(cache) if cache else None)))
        self.fitted = load_fitted(self.path, lambda plugin: self._plugins or noted_method_folder(plugin))

    def select(self, inputs: Sequence[Path]) -> list[Path]:
        """Choose the image files, folders and files of embeddings that `vectors` reads, and return all their files."""
        self._inputs, self._passed_over, self.flaws = inputs, list[Path](), list[str]()
        self.places = dict[str, Path]()  # where the picture of each image of a file of embeddings would be
        self._files = list(dict.fromkeys(file for path in inputs for file in self._files_in(path)))
        return self._files

    def vectors(self) -> Iterator[tuple[list[str], Vectors]]:
        """Yield the names and the vectors of the selected images that are usable, many at a time."""
        layers = list(map(layer_number, self.fitted.parts))
        for stored in (EmbeddingFile(file) for file in self._files if file.suffix.lower() in SUFFIXES):
            if names := sorted(stored.image_names()):
                self.places |= {name: stored.path.parent / name for name in names}
                vectors = self._joined(parts := [stored.images(names, layer) for layer in layers])
                if not self._same_model:
                    self._require_same_model(stored, parts)
                yield names, vectors
        files = [file for file in self._files if file.suffix.lower() not in SUFFIXES]
        for start in range(0, len(files), _IMAGES_AT_ONCE):
            keys, hashed = self._examined(files[start : start + _IMAGES_AT_ONCE])
            if not keys:
                continue
            cached, flaws = self._embed(hashed)
            self.flaws += [f"{path} {flaws[key]}" for path, key in keys.items() if key in flaws]
            if usable := {str(path): key for path, key in keys.items() if key not in flaws}:
                parts = [cached.image_store(layer).read(list(usable.values())) for layer in layers]
                yield list(usable), self._joined(parts)

    def report_problems(self, output: Path | None) -> bool:
        """Warn of whatever was left out or may mislead, and return whether any image could not be used."""
        if others := [str(file) for file in self._passed_over if file not in (output, self.path, *self._inputs)]:
            count = counted(len(others), "file")
            events.warn(f"passed over {count} that cannot be read as an image:{first_few(others)}")
        if not self.fitted.is_calibrated:
            events.warn(f"the probabilities of {self.path} are not calibrated. Fit it again, on more images")
        for flaw in self.flaws:
            events.warn(flaw, kind="failed")
        return bool(self.flaws)

    def _joined(self, parts: Sequence[Vectors]) -> Vectors:
        for (name, width), part in zip(self.fitted.parts.items(), parts, strict=True):
            if part.shape[1] != width:
                which = f" of {name}" if layer_number(name) else ""
                raise InputError(f"the embeddings{which} are {part.shape[1]} wide, and those that were fitted {width}.")
        return np.hstack(parts)

    def _require_same_model(self, stored: EmbeddingFile, parts: Sequence[Vectors]) -> None:
        """Raise an `InputError` if a file names another model than the fitted one, or its vectors look so."""
        fitted_key, key = self.fitted.about.get("encoder", {}).get("key"), stored.model_key()
        if fitted_key and key:
            doubt = None if key == fitted_key else "it was embedded with other weights or preprocessing"
        else:
            typical, point_map = self.fitted.about["typical"], self.fitted.point_map
            by_length = point_map.name != "spherical" and not point_map.joining
            known = ((name, part) for name, part in zip(self.fitted.parts, parts, strict=True) if name in typical)
            doubts = (Typical(*typical[name]).contrast(part, by_length=by_length) for name, part in known)
            doubt = next(filter(None, doubts), None)
        if doubt:
            raise InputError(
                f"{stored.path}: its vectors seem to be of another model than {self.path}'s, as {doubt}. "
                "Embed the images as the training images were; or, if they were, pass --same-model."
            )

    def _files_in(self, path: Path) -> list[Path]:
        """Return `path` if it is no folder, or else the images at any depth in it."""
        if not path.is_dir():
            return [path]
        found: list[Path] = []
        for parts in sorted(walk(path, strict=False), key=lambda parts: (parts[:-1], parts[-1])):
            (found if is_image(file := path.joinpath(*parts)) else self._passed_over).append(file)
        if not found:
            raise InputError(f"{path}: this folder holds no images.")
        return found

    def _examined(self, files: Sequence[Path]) -> tuple[dict[Path, str], dict[str, HashedFile]]:
        """Hash the files that are new or have changed. Return each readable image's cache key, and each key's file."""
        keys, hashed, rendering = {}, {}, self._rendering
        with events.progress("Checking", len(files), "images", fleeting=True) as meter:
            for folder, group in groupby(files, key=lambda file: file.parent):
                index, names = self._cache.file_index(folder), [file.name for file in group]
                for name, facts in zip(names, index.examine(names, Check.IMAGE_HEADER, meter.advance), strict=True):
                    if flaw := facts.flaw or self._out_of_scale(facts.pixel_range):
                        self.flaws.append(f"{folder / name} {flaw}")
                    else:
                        key = image_key(facts.digest, facts.quirks, rendering)
                        keys[folder / name], hashed[key] = key, index.locate(name)
        return keys, hashed

    def _out_of_scale(self, values: PixelRange | None) -> str | None:
        """Say why a deep image with this range cannot be shown to the model. A scale given with `--set` is trusted."""
        asked = self._encoder[0].preprocess
        if values is None or asked.as_stored or any("pixel_range" in option for option in self._overrides):
            return None
        if scale := asked.rendering().pixel_range:
            doubt = f"the training images' scale, {scale}, would lose it" if scale.loses(values) else None
        else:
            is_suited = not _SIXTEEN_BITS.loses(values) and 4 * values.high >= _SIXTEEN_BITS.high
            doubt = None if is_suited else "the fitted file has no scale for images of more than 8 bits"
        fix = "Give the values for black and white with --set 'preprocess.pixel_range=[LOW, HIGH]'"
        return doubt and f"has values in {values}, and {doubt}. {fix}"

    def _embed(self, files: Mapping[str, HashedFile]) -> tuple[ModelCache, dict[str, str]]:
        """Embed the images whose keys the cache lacks. Return where the vectors are, and each flaw by its key."""
        (spec, weights), keys = self._encoder, set(files)
        layers = [layer_number(name) for name in self.fitted.parts]
        precisions = precisions_of(spec, on_gpu=self._is_on_gpu)
        for cached in (ModelCache(spec, weights, self._cache, precision) for precision in precisions):
            if not cached.is_in_doubt() and all(cached.image_store(layer).present(keys) == keys for layer in layers):
                return cached, {}
        encoders, cached = self._loaded, ModelCache(spec, weights, self._cache, precisions[0])
        outputs = outputs_of(str(self.path), None, cached, spec.layers, keys)
        rows = dict(enumerate(filter(lacking_of(outputs).__contains__, files)))
        images = Images(str(self.path), lambda row: files[rows[row]], self._rendering)
        with events.progress("Embedding", len(rows), "images", fleeting=True) as meter:
            (flaws,) = run_cancellable(embed_images(encoders, images, rows, outputs, meter)).values()
        return cached, flaws

    @cached_property
    def _is_on_gpu(self) -> bool:
        return bool(find_cards().found)

    @cached_property
    def _encoder(self) -> tuple[EncoderSpec, Weights]:
        described = self.fitted.about.get("encoder", {})
        spec, weights = find_encoder(self.path, described, self._cache, self._overrides, self._plugins)
        if lacking := [name for name in self.fitted.parts if layer_number(name) not in (None, *spec.layers)]:
            raise InputError(f"{self.path} was fitted on {lacking[0]}, which the encoder's `layers` must include.")
        return spec, weights

    @cached_property
    def _rendering(self) -> Rendering:
        asked = self._encoder[0].preprocess.rendering()
        return replace(asked, pixel_range=asked.pixel_range or _SIXTEEN_BITS)

    @cached_property
    def _loaded(self) -> LocalEncoders:
        """The loaded model. If it is not the one that filled the cache, the cached vectors are set aside."""
        name, (spec, weights) = str(self.path), self._encoder
        precision = precisions_of(spec, on_gpu=self._is_on_gpu)[0]
        encoders = LocalEncoders([Network(name, spec, weights, {}, [precision])], Notices())
        try:
            run_cancellable(encoders.load(use_gpu=True))
        except WeightsError as error:
            raise InputError(f"{self.path}: {error}") from None
        profile, fitted = encoders.profiles[name], self.fitted.about["encoder"].get("probe")
        if fitted and not same_fingerprint(fitted, profile.fingerprints[None]):
            raise InputError(f"{self.path}: its encoder's weights or libraries have changed since. Fit it again.")
        if (cached := ModelCache(spec, weights, self._cache, precision)).contradicts(profile, None):
            cached.set_aside()
        ModelCache(spec, weights, self._cache, precision).remember(profile, None)
        return encoders
