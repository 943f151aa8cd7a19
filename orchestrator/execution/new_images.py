"""The vectors of images that are in no dataset, for `orch predict` and `orch search`. This needs no Ray."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from orchestrator import events
from orchestrator.cache.files import Check, FileIndex
from orchestrator.cache.store import Cache
from orchestrator.execution.backend import Notices
from orchestrator.execution.batches import embed_images, lacking_of, outputs_of
from orchestrator.execution.local import LocalEncoders
from orchestrator.execution.networks import Network
from orchestrator.interrupts import run_cancellable
from orchestrator.sources.images import image_key
from orchestrator.sources.model_cache import ModelCache, precisions_of
from orchestrator.sources.saved_encoder import find_encoder, noted_method_folder
from tasks.datasets.layout import walk
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.embedding_file import SUFFIXES, EmbeddingFile
from tasks.encoders.interface import same_fingerprint
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.hardware.cards import find_cards
from tasks.images.decoding import is_image
from tasks.images.deep import PixelRange
from tasks.images.rendering import Rendering
from tasks.model.fitted_file import load_fitted
from tasks.model.fitted_model import Vectors
from tasks.study.features import layer_number

_IMAGES_AT_ONCE = 32_768
_SIXTEEN_BITS = PixelRange(0.0, 65535.0)  # the scale for deep images if the fitted file has none


@dataclass(frozen=True)
class _Image:
    """A readable image file, with its key in the embedding cache and the index that hashed it."""

    path: Path
    key: str
    index: FileIndex


class _Files(list[_Image]):
    """Images as `ImageFiles`. One that has changed since it was hashed is read as empty, so that it is rejected."""

    name = "Embedding"

    def read(self, rows: Sequence[int]) -> list[bytes]:
        return [self[row].index.read(self[row].path.name) or b"" for row in rows]

    locate = read


class NewImages:
    """The images that a user names, as vectors for a fitted model. Only those that the cache lacks are embedded.

    Args:
        model: The fitted file.
        inputs: Image files, folders of them, and files of embeddings.
        cache: The cache to read and to add to.
        overrides: `KEY=VALUE` changes to the encoder's entry.
        plugins: The folder of the encoder's or the method's plug-in, if the user names it.
        same_model: Whether the user vouches that the files of embeddings are of the fitted model's encoder.

    Attributes:
        model: The path of the fitted file.
        fitted: The fitted model.
        files: The image files and the files of embeddings.
        flaws: A line for each image that `vectors` could not use.
        places: For each image of a file of embeddings, where its picture would be.

    Raises:
        InputError: If the fitted file is unusable, or a folder holds no image.
    """

    def __init__(
        self,
        model: Path,
        inputs: Sequence[Path],
        cache: Cache,
        overrides: Sequence[str],
        plugins: Path | None,
        same_model: bool = False,
    ) -> None:
        self._same_model = same_model
        self.model, self._cache, self._overrides, self._plugins = model, cache, overrides, plugins
        self.fitted = load_fitted(model, lambda plugin: plugins or noted_method_folder(plugin))
        self.take(inputs)

    def take(self, inputs: Sequence[Path]) -> None:
        """Turn to these inputs, in place of any earlier ones."""
        self._inputs, self._passed_over, self.flaws = inputs, list[Path](), list[str]()
        self.places = dict[str, Path]()
        self.files = list(dict.fromkeys(file for path in inputs for file in self._files_in(path)))

    def vectors(self) -> Iterator[tuple[list[str], Vectors]]:
        """Yield the names and the vectors of the usable images, many at a time."""
        layers = list(map(layer_number, self.fitted.parts))
        for stored in (EmbeddingFile(file) for file in self.files if file.suffix.lower() in SUFFIXES):
            if names := sorted(stored.image_names()):
                self.places |= {name: stored.path.parent / name for name in names}
                vectors = self._joined(parts := [stored.images(names, layer) for layer in layers])
                if not self._same_model:
                    self._require_same_model(stored, parts)
                yield names, vectors
        files = [file for file in self.files if file.suffix.lower() not in SUFFIXES]
        for start in range(0, len(files), _IMAGES_AT_ONCE):
            if images := self._examined(files[start : start + _IMAGES_AT_ONCE]):
                cached, flaws = self._embed(_Files({image.key: image for image in images}.values()))
                self.flaws += [f"{image.path} {flaws[image.key]}" for image in images if image.key in flaws]
                if usable := {str(image.path): image.key for image in images if image.key not in flaws}:
                    parts = [cached.image_store(layer).read(list(usable.values())) for layer in layers]
                    yield list(usable), self._joined(parts)

    def report_problems(self, output: Path | None) -> bool:
        """Warn of whatever was left out or may mislead, and return whether any image could not be used."""
        if others := [str(file) for file in self._passed_over if file not in (output, self.model, *self._inputs)]:
            count = counted(len(others), "file")
            events.warn(f"passed over {count} that cannot be read as an image:{first_few(others)}")
        if not self.fitted.is_calibrated:
            events.warn(f"the probabilities of {self.model} are not calibrated. Fit it again, on more images")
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
            doubt = next(filter(None, map(self.fitted.contrast, self.fitted.parts, parts)), None)
        if doubt:
            raise InputError(
                f"{stored.path}: its vectors seem to be of another model than {self.model}'s, as {doubt}. "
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

    def _examined(self, files: Sequence[Path]) -> list[_Image]:
        """Hash the files that are new or have changed, and return those that can be read as images."""
        images, rendering = [], self._rendering
        with events.progress("Checking", len(files), "images", fleeting=True) as meter:
            for folder, group in groupby(files, key=lambda file: file.parent):
                index, names = self._cache.file_index(folder), [file.name for file in group]
                for name, facts in zip(names, index.examine(names, Check.IMAGE_HEADER, meter.advance), strict=True):
                    if flaw := facts.flaw or self._out_of_scale(facts.pixel_range):
                        self.flaws.append(f"{folder / name} {flaw}")
                    else:
                        images.append(_Image(folder / name, image_key(facts.digest, facts.quirks, rendering), index))
        return images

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

    def _embed(self, images: _Files) -> tuple[ModelCache, dict[str, str]]:
        """Embed those of some distinct images that the cache lacks. Return where they are, and each flaw by its key."""
        (spec, weights), keys = self._encoder, {image.key for image in images}
        layers = [layer_number(name) for name in self.fitted.parts]
        precisions = precisions_of(spec, on_gpu=self._is_on_gpu)
        for cached in (ModelCache(spec, weights, self._cache, precision) for precision in precisions):
            if not cached.is_in_doubt() and all(cached.image_store(layer).present(keys) == keys for layer in layers):
                return cached, {}
        encoders, cached = self._loaded, ModelCache(spec, weights, self._cache, precisions[0])
        outputs = outputs_of(str(self.model), None, cached, spec.layers, keys)
        lacking = lacking_of(outputs)
        rows = {row: image.key for row, image in enumerate(images) if image.key in lacking}
        with events.progress(images.name, len(rows), "images", fleeting=True) as meter:
            (flaws,) = run_cancellable(embed_images(encoders, images, rows, self._rendering, outputs, meter)).values()
        return cached, {
            key: "changed while it was being read" if why == "is empty" else why for key, why in flaws.items()
        }

    @cached_property
    def _is_on_gpu(self) -> bool:
        return bool(find_cards().found)

    @cached_property
    def _encoder(self) -> tuple[EncoderSpec, Weights]:
        described = self.fitted.about.get("encoder", {})
        spec, weights = find_encoder(self.model, described, self._cache, self._overrides, self._plugins)
        if lacking := [name for name in self.fitted.parts if layer_number(name) not in (None, *spec.layers)]:
            raise InputError(f"{self.model} was fitted on {lacking[0]}, which the encoder's `layers` must include.")
        return spec, weights

    @cached_property
    def _rendering(self) -> Rendering:
        asked = self._encoder[0].preprocess.rendering()
        return replace(asked, pixel_range=asked.pixel_range or _SIXTEEN_BITS)

    @cached_property
    def _loaded(self) -> LocalEncoders:
        """The loaded model. If it is not the one that filled the cache, the cached vectors are set aside."""
        name, (spec, weights) = str(self.model), self._encoder
        precision = precisions_of(spec, on_gpu=self._is_on_gpu)[0]
        try:
            encoders = LocalEncoders([Network(name, spec, weights, {}, [precision])], Notices())
        except WeightsError as error:
            raise InputError(f"{self.model}: {error}") from None
        profile, fitted = encoders.profiles[name], self.fitted.about["encoder"].get("probe")
        if fitted and not same_fingerprint(fitted, profile.fingerprints[None]):
            raise InputError(f"{self.model}: its encoder's weights or libraries have changed since. Fit it again.")
        if (cached := ModelCache(spec, weights, self._cache, precision)).contradicts(profile, None):
            cached.set_aside()
        ModelCache(spec, weights, self._cache, precision).remember(profile, None)
        return encoders
