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
from orchestrator.execution.batches import Job, best_mode, embed
from orchestrator.execution.in_process import LocalEncoder
from orchestrator.execution.loaded_model import Model
from orchestrator.execution.notices import Notices
from orchestrator.interrupts import run_cancellable
from orchestrator.sources.images import image_key
from orchestrator.sources.model_cache import ModelCache
from orchestrator.sources.saved_encoder import find_encoder, noted_method_folder
from tasks.datasets.layout import walk
from tasks.encoders.base import EncoderSpec, Weights
from tasks.encoders.embedding_file import SUFFIXES, EmbeddingFile
from tasks.encoders.interface import Mode, are_same_probes
from tasks.errors import InputError, WeightsError, counted, first_few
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
                mode, flaws = self._embed(list({image.key: image for image in images}.values()))
                self.flaws += [f"{image.path} {flaws[image.key]}" for image in images if image.key in flaws]
                if usable := {str(image.path): image.key for image in images if image.key not in flaws}:
                    parts = [self._cached.image_store(mode, layer).read(list(usable.values())) for layer in layers]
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

    def _embed(self, images: Sequence[_Image]) -> tuple[Mode, dict[str, str]]:
        """Embed those of some distinct images that the cache lacks. Return their mode, and each flaw by its key."""
        keys, changed = [image.key for image in images], dict[str, str]()

        def lacking_in(mode: Mode) -> list[_Image]:
            stores = [self._cached.image_store(mode, layer_number(name)) for name in self.fitted.parts]
            present = set.intersection(*(store.present(keys) for store in stores))
            return [image for image in images if image.key not in present]

        def read(some: Sequence[_Image]) -> list[bytes]:
            files = {image.key: image.index.read(image.path.name) for image in some}
            changed.update({key: "changed while it was being read" for key, file in files.items() if file is None})
            return [file or b"" for file in files.values()]

        async def fill(mode: Mode, count: int) -> tuple[Mode, dict[str, str]]:
            mode = await best_mode(
                encoder, name, self._cached, mode, keys, count, lambda part: read(images[part]), "Embedding"
            )
            lacking, stores = lacking_in(mode), self._cached.image_stores(mode)
            for store in stores.values():
                store.settle(keys)

            def arguments(part: slice) -> tuple[object, ...]:
                return read(lacking[part]), mode, len(lacking) - part.start, self._rendering

            job = Job(name, "Embedding", "images", [image.key for image in lacking], list(stores.items()), arguments)
            return mode, await embed(encoder, job, fleeting=True) | changed

        if not (count := len(lacking_in(mode := self._cached.fullest_mode(keys)))):
            return mode, {}
        encoder, name = self._loaded, str(self.model)
        return run_cancellable(fill(mode, count))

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
    def _cached(self) -> ModelCache:
        if ModelCache(*self._encoder, self._cache).probe() or "probe" in self.fitted.about["encoder"]:
            _ = self._loaded  # only loading the model shows whether the cached vectors are still its own
        return ModelCache(*self._encoder, self._cache)

    @cached_property
    def _loaded(self) -> LocalEncoder:
        try:
            encoder = LocalEncoder([Model(str(self.model), *self._encoder)], Notices([]))
        except WeightsError as error:
            raise InputError(f"{self.model}: {error}") from None
        (profile,) = encoder.profiles.values()
        if not are_same_probes(self.fitted.about["encoder"].get("probe"), profile.probe):
            raise InputError(f"{self.model}: the weights that its plug-in loads have changed since. Fit it again.")
        (cached := ModelCache(*self._encoder, self._cache)).renew_if_changed(profile)
        if cached.profile() is None:
            cached.remember(profile)
        return encoder
