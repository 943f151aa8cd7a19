"""From image files to a batch of inputs on the device: by PIL in threads, or by nvJPEG and a resize on the GPU."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tasks.encoders.models.base import Encoder
from tasks.encoders.running.threads import thread_pool
from tasks.errors import WeightsError
from tasks.images.decoding import BadImageError, decode
from tasks.images.jpeg import ordinary_jpeg
from tasks.images.preprocess import Preprocess, is_oblong

_LEAST_SIDE = 32  # below it, the decoders' different ways of filling in colour show
_MOST_PIXELS = 1 << 25  # of an image for nvJPEG
_GROUP_PIXELS = 1 << 26  # that are decoded at once

warnings.filterwarnings("ignore", message="The given buffer is not writable")  # it is only read
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision.io")

_TINY_BYTES = 4096  # such a file is decoded sooner than another thread has taken it up


@dataclass(frozen=True)
class Batch:
    """The `(n, 3, height, width)` inputs of the files that could be decoded, in order, and why each other could not."""

    pixels: Tensor | None
    rejected: dict[int, str]


class Decoder:
    """Makes batches. On a GPU it works on a stream of its own, beside the forward pass, for one caller at a time.

    It counts the files that were decoded `by_nvjpeg`, and those `refused_by_nvjpeg`.
    """

    def __init__(self, encoder: Encoder, device: torch.device, threads: int) -> None:
        self._encoder, self._device, self._pool = encoder, device, thread_pool(threads)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._turn = threading.Lock()
        self.by_nvjpeg = self.refused_by_nvjpeg = 0

    @torch.inference_mode()
    def batch(self, files: Sequence[bytes], decoder: str, dtype: torch.dtype) -> Batch:
        """With the `decoder` nvjpeg, whatever that cannot take goes through PIL."""
        sizes = {place: size for place, file in enumerate(files) if decoder == "nvjpeg" and (size := _fit(file))}
        others = {place: file for place, file in enumerate(files) if place not in sizes}
        jobs = {
            place: self._pool.submit(self._by_pil, file) for place, file in others.items() if len(file) > _TINY_BYTES
        }
        parts: list[tuple[list[int], Tensor]] = []
        with self._own_stream():
            for places in _groups(sizes):
                try:
                    parts.append((places, self._by_nvjpeg([files[place] for place in places])))
                    self.by_nvjpeg += len(places)
                except RuntimeError:  # one damaged file, or a lack of memory, fails its whole group
                    self.refused_by_nvjpeg += len(places)
                    jobs |= {place: self._pool.submit(self._by_pil, files[place]) for place in places}
            outcomes = {
                place: jobs[place].result() if place in jobs else self._by_pil(files[place])
                for place in sorted({*others, *jobs})
            }
            if inputs := {place: outcome for place, outcome in outcomes.items() if isinstance(outcome, Tensor)}:
                if len({tensor.shape for tensor in inputs.values()}) > 1:
                    raise WeightsError("its inputs differ in size from image to image. Give it a `preprocess`.")
                parts.append((list(inputs), torch.stack(list(inputs.values())).to(self._device)))
            pixels = _in_order(parts).to(dtype) if parts else None
        if pixels is not None and self._stream is not None:
            pixels.record_stream(torch.cuda.default_stream(self._device))
        return Batch(pixels, {place: outcome for place, outcome in outcomes.items() if isinstance(outcome, str)})

    def _by_pil(self, file: bytes) -> Tensor | str:
        try:
            return self._encoder.transform(decode(file))
        except BadImageError as error:
            return str(error)

    def _by_nvjpeg(self, files: Sequence[bytes]) -> Tensor:
        """On a CPU, torchvision decodes with libjpeg instead, and all else is the same."""
        # torchvision means to drop this. The choice of a mode will then fall back to PIL.
        from torchvision.io import ImageReadMode, decode_jpeg

        assert self._encoder.preprocess is not None
        if (
            self._stream is not None
        ):  # nvJPEG writes from yet another stream, into memory that earlier work may still be reading
            self._stream.synchronize()
        encoded = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
        images = decode_jpeg(encoded, mode=ImageReadMode.RGB, device=self._device)
        return _preprocess(self._encoder.preprocess, images)

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with self._turn, torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()


def _fit(file: bytes) -> int:
    """The pixels of a file that nvJPEG should take, or 0."""
    size = ordinary_jpeg(file)
    fits = size and min(size) >= _LEAST_SIDE and not is_oblong(*size) and size.width * size.height <= _MOST_PIXELS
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


def _preprocess(recipe: Preprocess, images: Sequence[Tensor]) -> Tensor:
    """Follow a recipe on `(3, height, width)` bytes. Images of one size are resized together."""
    by_shape: defaultdict[torch.Size, list[int]] = defaultdict(list)
    for place, image in enumerate(images):
        by_shape[image.shape].append(place)
    parts = []
    for shape, places in by_shape.items():
        width, height, left, top = recipe.layout(shape[2], shape[1])
        group = torch.stack([images[place] for place in places]) if len(places) > 1 else images[places[0]][None]
        resized = interpolate(group.float(), (height, width), mode=recipe.interpolation, antialias=True)
        parts.append((places, resized[:, :, top : top + recipe.crop, left : left + recipe.crop]))
    pixels = _in_order(parts)
    mean, std = 255 * pixels.new_tensor([recipe.mean, recipe.std])[..., None, None]
    return (pixels.clamp(0, 255).round_() - mean).div_(std)


def _in_order(parts: Sequence[tuple[list[int], Tensor]]) -> Tensor:
    """The rows of all parts, sorted by their places. Those of each part are in order."""
    if len(parts) == 1:
        return parts[0][1]
    order = torch.tensor([place for places, _ in parts for place in places]).argsort()
    return torch.cat([rows for _, rows in parts])[order.to(parts[0][1].device)]
