"""Decoding image files into a batch of model inputs on the device.

The decoders are listed in `tasks.encoders.interface`. A file's "place" is its index in the batch.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from tasks.encoders.models.base import Encoder
from tasks.encoders.running.resizing import MOST_PIXELS, levels_to_send, normalise, resize_on_device
from tasks.encoders.running.threads import thread_pool
from tasks.errors import WeightsError
from tasks.images.decoding import BadImageError, decode
from tasks.images.jpeg import exif_of, ordinary_jpeg
from tasks.images.preprocess import Preprocess, is_oblong
from tasks.images.rendering import Rendering, turn_of

T = TypeVar("T")

_LEAST_SIDE = 32  # in smaller images, the decoders' different chroma upsampling becomes noticeable
_GROUP_PIXELS = 1 << 26  # the most pixels that nvJPEG decodes in one call
_MOST_FILES_IN_CHUNK = 8  # handing a chunk to a thread costs about a tenth of decoding one small image
_TINY_BYTES = 4096  # on a CPU, decoding files this small is quicker than handing them to another thread

warnings.filterwarnings("ignore", message="The given buffer is not writable")  # it is only read
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision.io")

Part = tuple[list[int], Tensor]  # the places of some of a batch's files, and their pixels


class Staged(NamedTuple):
    """Decoded images that are ready to be sent to the device.

    Attributes:
        places: The indices of the images' files in the batch.
        values: The images, stacked along the first axis.
        is_resized: Whether the images are already resized and cropped.
    """

    places: list[int]
    values: Tensor
    is_resized: bool


@dataclass(frozen=True)
class Batch:
    """A batch of model inputs.

    Attributes:
        pixels: The `(n, 3, height, width)` inputs of the files that could be decoded, in order. None if none could.
        rejected: The reason why each other file could not be decoded, by the file's index.
    """

    pixels: Tensor | None
    rejected: dict[int, str]


class Decoder:
    """A decoder that turns image files into batches, using a pool of threads.

    On a GPU it has its own CUDA stream, so that it runs alongside the forward pass.

    Attributes:
        by_nvjpeg: The number of files that nvJPEG has decoded.
    """

    def __init__(self, encoder: Encoder, device: torch.device, threads: int) -> None:
        self._encoder, self._device, self._threads, self._pool = encoder, device, threads, thread_pool(threads)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()
        self.by_nvjpeg = 0

    @torch.inference_mode()
    def batch(
        self, files: Sequence[bytes], decoder: str, dtype: torch.dtype, rendering: Rendering | None = None
    ) -> Batch:
        """Decode files into a batch of inputs of `dtype`. Files that nvJPEG cannot handle are decoded on the CPU.

        `rendering` is the encoder's own, with the pixel range of the files' dataset.
        """
        recipe = None if decoder == "pil" else self._encoder.preprocess
        parts = self._nvjpeg_parts(files, recipe) if recipe and decoder == "nvjpeg" else []
        done = {place for places, _ in parts for place in places}
        others = {place: file for place, file in enumerate(files) if place not in done}
        staged, rejected = self.stage(others, recipe, rendering)
        with self._own_stream():
            for places, values, is_resized in staged:
                sent = values.to(self._device, non_blocking=True)
                if recipe:
                    levels = sent[..., :3].permute(0, 3, 1, 2)
                    sent = levels.float() if is_resized else resize_on_device(recipe, levels)
                parts.append((places, sent))
            pixels = _in_order(parts) if parts else None
            if pixels is not None:
                pixels = (normalise(recipe, pixels) if recipe else pixels).to(dtype)
        if pixels is not None and self._stream is not None:
            pixels.record_stream(torch.cuda.default_stream(self._device))
        return Batch(pixels, rejected)

    def stage(
        self, files: Mapping[int, bytes], recipe: Preprocess | None, rendering: Rendering | None = None
    ) -> tuple[list[Staged], dict[int, str]]:
        """Decode files on the CPU. Return the tensors to send to the device, and why each failed file was rejected.

        With a recipe, the images stay in uint8. Without one, the model's own transform makes float32 inputs.
        """
        if recipe is None:
            inputs, rejected = self._decode_each(files, self._encoder.transform, rendering)
            if len({tensor.shape for tensor in inputs.values()}) > 1:
                raise WeightsError("its inputs differ in size from image to image. Give it a `preprocess`.")
            return [Staged(list(inputs), torch.stack(list(inputs.values())), True)] if inputs else [], rejected

        images, rejected = self._decode_each(files, partial(levels_to_send, recipe), rendering)
        kinds, staged = {place: (image.values.shape, image.is_resized) for place, image in images.items()}, []
        for (shape, is_resized), places in _places_by_kind(kinds).items():
            # Pinned memory lets the GPU copy asynchronously, while this thread continues.
            values = torch.empty((len(places), *shape), dtype=torch.uint8, pin_memory=self._stream is not None)
            np.stack([images[place].values for place in places], out=values.numpy())
            staged.append(Staged(places, values, is_resized))
        return staged, rejected

    def _decode_each(
        self, files: Mapping[int, bytes], prepare: Callable[[Image], T], rendering: Rendering | None
    ) -> tuple[dict[int, T], dict[int, str]]:
        """Decode and `prepare` each file in the pool. Return the results in order, and why each bad file failed."""
        values: dict[int, T] = {}
        rejected: dict[int, str] = {}

        def run(places: Sequence[int]) -> None:
            for place in places:
                try:
                    values[place] = prepare(decode(files[place], rendering or self._encoder.rendering))
                except BadImageError as error:
                    rejected[place] = str(error)

        places = list(files)
        if self._stream is None and max(map(len, files.values()), default=0) <= _TINY_BYTES:
            run(places)
        else:
            size = min(max(len(places) // self._threads, 1), _MOST_FILES_IN_CHUNK)
            list(self._pool.map(run, (places[start : start + size] for start in range(0, len(places), size))))
        return {place: values[place] for place in places if place in values}, dict(sorted(rejected.items()))

    def _nvjpeg_parts(self, files: Sequence[bytes], recipe: Preprocess) -> list[Part]:
        parts = []
        sizes = {place: size for place, file in enumerate(files) if (size := _nvjpeg_pixel_count(file))}
        if not self._encoder.rendering.as_stored:  # nvJPEG ignores EXIF orientation, so leave rotated files to the CPU
            sizes = {place: size for place, size in sizes.items() if turn_of(exif_of(files[place])) is None}
        for places in _groups(sizes):
            # One damaged file, or a lack of memory, fails its whole group.
            with suppress(RuntimeError), self._own_stream():
                parts.append((places, self._by_nvjpeg([files[place] for place in places], recipe)))
                self.by_nvjpeg += len(places)
        return parts

    def _by_nvjpeg(self, files: Sequence[bytes], recipe: Preprocess) -> Tensor:
        """Decode and resize on the device. On a CPU, torchvision decodes with libjpeg, and all else is the same."""
        # torchvision plans to remove `decode_jpeg`. Mode selection will then fall back to the other decoders.
        from torchvision.io import ImageReadMode, decode_jpeg

        if self._stream is not None:
            # nvJPEG writes from yet another stream, into memory that earlier work may still be reading.
            self._stream.synchronize()
        encoded = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
        images = decode_jpeg(encoded, mode=ImageReadMode.RGB, device=self._device)
        groups = _places_by_kind({place: image.shape for place, image in enumerate(images)}).values()
        return _in_order(
            [(places, resize_on_device(recipe, torch.stack([images[place] for place in places]))) for places in groups]
        )

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Work on the decoder's stream, one caller at a time, and wait for that work to end."""
        if self._stream is None:
            yield
            return
        with self._lock, torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()


def _nvjpeg_pixel_count(file: bytes) -> int:
    """Return the number of pixels in a file that suits nvJPEG, or 0 for any other file."""
    size = ordinary_jpeg(file)
    fits = size and min(size) >= _LEAST_SIDE and not is_oblong(*size) and size.width * size.height <= MOST_PIXELS
    return size.width * size.height if size and fits else 0


def _groups(sizes: Mapping[int, int]) -> Iterator[list[int]]:
    group: list[int] = []
    total = 0
    for place, pixels in sizes.items():
        if total + pixels > _GROUP_PIXELS:
            yield group
            group, total = [], 0
        group.append(place)
        total += pixels
    if group:
        yield group


def _places_by_kind(kinds: Mapping[int, T]) -> dict[T, list[int]]:
    groups: dict[T, list[int]] = {}
    for place, kind in kinds.items():
        groups.setdefault(kind, []).append(place)
    return groups


def _in_order(parts: Sequence[Part]) -> Tensor:
    """Join the rows of all parts, sorted by their places. The rows within each part are already in order."""
    if len(parts) == 1:
        return parts[0][1]
    order = torch.tensor([place for places, _ in parts for place in places]).argsort()
    return torch.cat([rows for _, rows in parts])[order.to(parts[0][1].device)]
