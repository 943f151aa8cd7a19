"""Embedding image files and prompts with a loaded encoder."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tasks.encoders.interface import Embedded, Mode, Profile, flawed_rows
from tasks.encoders.models.base import Encoder
from tasks.encoders.models.class_token import skip_unread_tokens
from tasks.encoders.running.choice import quickest_mode, same_vectors
from tasks.encoders.running.forward import Forward, batch_size_for, least_seconds
from tasks.encoders.running.pixels import Batch, Decoder
from tasks.encoders.running.threads import thread_pool
from tasks.errors import WeightsError, first_line
from tasks.images.rendering import Rendering
from tasks.matrices import forbid_reduced_float32

_GPU_LANES = 3  # a batch being decoded, one waiting, and one in the forward pass

Decoded = dict[Hashable, Batch]  # the float32 inputs that embedders have made of one list of files


class Embedder:
    """A runner that embeds image files and prompts with one encoder on one device.

    Each batch is decoded and run through the model in a lane, which is a thread of a small pool that all callers share.
    On a CPU there is one lane for each core, which is quicker than dividing each matrix product among the cores. On a
    GPU only one lane at a time decodes and only one runs the model, so decoding overlaps the forward pass.
    """

    def __init__(self, encoder: Encoder, device: torch.device, threads: int) -> None:
        self.encoder, self.device = encoder, device
        self._decoder = Decoder(encoder, device, threads)
        self._forwards: dict[str, Forward] = {}
        self._forward_seconds: dict[str, float] = {}  # seconds per image, by precision
        self._lock = threading.Lock()
        self._parallel_forward = device.type == "cpu" and encoder.thread_safe
        if device.type == "cuda":
            self._lanes = thread_pool(_GPU_LANES)
        else:
            self._lanes = thread_pool(threads) if self._parallel_forward else thread_pool(1, torch_threads=threads)
        forbid_reduced_float32()  # convolutions default to TensorFloat-32, and a plug-in may have allowed more

    @torch.inference_mode()
    def profile(self) -> Profile:
        """Check that the model can embed a test image, spare it the work that nothing reads, and return its profile.

        Raises:
            WeightsError: If the model fails on the output of its own preprocessing.
        """
        pixels = self.encoder.transform(Image.new("RGB", (320, 240), "gray"))[None].to(self.device)

        def run() -> Tensor:
            return self.encoder.vectors(self.encoder.tower(pixels))

        try:
            run()
            if not self.encoder.pools_patches:
                skip_unread_tokens(self.encoder.network, run)
            probe = self.encoder.probe()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            size = " x ".join(map(str, pixels.shape[2:]))
            raise WeightsError(
                f"it fails on an input of {size} pixels ({first_line(error)}). Check `preprocess`."
            ) from error
        finally:
            self.encoder.check_files()
        return Profile(self.encoder.curvature, self.device.type, probe)

    def choose_mode(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> Mode:
        """Time `modes` on sample files, and return the quickest whose vectors agree with the first, exact mode's."""
        if len(modes) == 1 or not len((exact := self.images(samples, modes[0])).vectors):
            return modes[0]

        def agrees(mode: Mode) -> bool:
            with suppress(Exception):
                return same_vectors(self.images(samples, mode, exactly=True), exact)
            return False

        seconds = self.time_modes(modes, samples)
        mode = quickest_mode({modes[0]: math.inf} | seconds, agrees)
        # Drop the towers of the other precisions, as each holds a copy of the weights.
        self._forwards = {name: forward for name, forward in self._forwards.items() if name == mode.precision}
        return mode

    @torch.inference_mode()
    def time_modes(self, modes: Sequence[Mode], samples: Sequence[bytes]) -> dict[Mode, float]:
        """Return the seconds that an image takes in each mode that works here: its decoding plus its forward pass.

        The two steps are timed separately, so three precisions and three decoders cost six timings rather than nine.
        """
        decoding, pixels = {}, self._decoder.batch(samples, modes[0].decoder, torch.float32).pixels
        assert pixels is not None, "no sample can be decoded"
        for decoder in dict.fromkeys(mode.decoder for mode in modes):
            if decoder == modes[0].decoder or self.encoder.preprocess:
                with suppress(Exception):  # a GPU, a driver or a library may lack anything that a mode needs
                    self._decoder.by_nvjpeg = 0
                    seconds = least_seconds(partial(self._decoder.batch, samples, decoder, torch.float32))
                    if decoder != "nvjpeg" or self._decoder.by_nvjpeg:
                        decoding[decoder] = seconds / len(samples)
        for precision in {mode.precision for mode in modes} - self._forward_seconds.keys():
            with suppress(Exception):
                inputs = pixels.to(getattr(torch, precision))
                self._forward_seconds[precision] = self._forward(precision).seconds_each(inputs)
        return {
            mode: decoding[mode.decoder] + self._forward_seconds[mode.precision]
            for mode in modes
            if mode.decoder in decoding and mode.precision in self._forward_seconds
        }

    @torch.inference_mode()
    def images(
        self,
        files: Sequence[bytes],
        mode: Mode,
        images_left: int = 0,
        rendering: Rendering | None = None,
        *,
        exactly: bool = False,
        decoded: Decoded | None = None,
    ) -> Embedded:
        """Embed image files in the given mode.

        Args:
            files: The bytes of each image file.
            mode: The precision and the decoder to use.
            images_left: How many images this device has yet to embed. It decides whether compiling is worthwhile.
            rendering: The encoder's rendering with the pixel range of the files' dataset, if it needs one.
            exactly: Whether to keep strictly to `mode`. Otherwise an image that overflows half precision is embedded
                again in float32.
            decoded: Where several embedders of these same files keep their inputs, so that each is made only once.
        """
        features, rejected = self._features(files, mode, self.encoder.vectors, rendering, images_left, decoded)
        places = [place for place in range(len(files)) if place not in rejected]
        widths = self.encoder.widths or [0] * (1 + len(self.encoder.further_parts))
        parts = np.split(features.cpu().numpy(), np.cumsum(widths[:-1], dtype=int), axis=1)
        if mode.precision != "float32" and not exactly:
            for row in _flaws(parts):
                again = self.images([files[places[row]]], Mode("float32", mode.decoder), rendering=rendering)
                if not again.rejected:
                    for part, exact in zip(parts, again.parts.values(), strict=True):
                        part[row] = exact[0]
        return _drop_flawed_rows(parts, self.encoder.further_parts, places, rejected)

    @torch.inference_mode()
    def patches(
        self, files: Sequence[bytes], mode: Mode, rendering: Rendering | None = None
    ) -> tuple[Tensor, dict[int, str]]:
        """Return the `(n, patches, d)` patch features of the decodable files, and why each other file failed."""
        encoder = self.encoder
        patches, rejected = self._features(
            files, mode, lambda returned: encoder.patches(encoder.features(returned)), rendering
        )
        if mode.precision != "float32" and not patches.isfinite().all():
            return self.patches(files, Mode("float32", mode.decoder), rendering)
        return patches, rejected

    def is_compiled(self, mode: Mode) -> bool:
        """Return whether full batches in this mode go through a compiled tower."""
        return self._forward(mode.precision).compiled is not None

    def forget_memory_limits(self) -> None:
        """Go back to full batches, after other work that filled the device's memory has ended."""
        with self._lock:
            self._forwards.clear()

    @torch.inference_mode()
    def texts(self, prompts: Sequence[str]) -> Embedded:
        """Embed prompts, always in float32. Sorted prompts are quickest, as neighbours share their prefixes."""
        with self._lock:
            vectors = self._text_vectors(prompts).cpu().numpy()
        self.encoder.check_files()
        return _drop_flawed_rows([vectors], (), range(len(prompts)), {})

    def _features(
        self,
        files: Sequence[bytes],
        mode: Mode,
        finish: Callable[[Any], Tensor],
        rendering: Rendering | None,
        images_left: int = 0,
        decoded: Decoded | None = None,
    ) -> tuple[Tensor, dict[int, str]]:
        """Return `finish` applied to the tower's features of the decodable files, and why each other file failed."""
        on_gpu, dtype = self.device.type == "cuda", getattr(torch, mode.precision)
        forward = self._forward(mode.precision)

        def decode(start: int) -> Batch:
            some = files[start : start + size]
            if decoded is None:
                return self._decoder.batch(some, mode.decoder, dtype, rendering)
            key = self.encoder.input_key, mode.decoder, rendering or self.encoder.rendering, start, len(some)
            if key not in decoded:
                decoded[key] = self._decoder.batch(some, mode.decoder, torch.float32, rendering)
            pixels, rejected = decoded[key].pixels, decoded[key].rejected
            return Batch(None if pixels is None else pixels.to(dtype), rejected)

        @torch.inference_mode()
        def run(start: int) -> tuple[Tensor | None, dict[int, str]]:
            try:
                batch = decode(start)
            except torch.OutOfMemoryError:
                forward.batch_size = min(forward.batch_size, max(size // 2, 1))
                raise
            flaws = {start + place: why for place, why in batch.rejected.items()}
            if batch.pixels is None:
                return None, flaws
            with nullcontext() if self._parallel_forward else self._lock:
                if on_gpu and images_left:
                    forward.compile_if_repaid(batch.pixels, images_left)
                return forward(batch.pixels, finish), flaws

        while True:
            size = forward.batch_size
            try:
                outcomes = list(self._lanes.map(run, range(0, len(files), size)))
                break
            except torch.OutOfMemoryError:
                if size == 1 or forward.batch_size >= size:
                    raise
                if decoded:  # shared inputs take memory too
                    decoded.clear()
                decoded = None
        self.encoder.check_files()
        rejected = {place: why for _, flaws in outcomes for place, why in flaws.items()}
        parts = [features for features, _ in outcomes if features is not None]
        return torch.cat(parts) if parts else torch.empty(0, 0), rejected

    def _forward(self, precision: str) -> Forward:
        with self._lock:
            if precision not in self._forwards:
                side = self.encoder.preprocess.crop if self.encoder.preprocess else None
                tower = self.encoder.tower_in(getattr(torch, precision))
                self._forwards[precision] = Forward(tower, batch_size_for(self.device, side))
            return self._forwards[precision]

    def _text_vectors(self, prompts: Sequence[str]) -> Tensor:
        try:
            return self.encoder.encode_texts(prompts)
        except torch.OutOfMemoryError:
            if len(prompts) == 1:
                raise
        half = len(prompts) // 2
        return torch.cat([self._text_vectors(prompts[:half]), self._text_vectors(prompts[half:])])


def _flaws(parts: Sequence[np.ndarray]) -> dict[int, str]:
    """Describe each row that is zero or not finite in the output or in any layer."""
    return {row: flaw for vectors in parts for row, flaw in flawed_rows(vectors).items()}


def _drop_flawed_rows(
    parts: Sequence[np.ndarray], layers: Sequence[int], places: Sequence[int], rejected: dict[int, str]
) -> Embedded:
    """Return the usable rows of `parts`, which are the output's vectors followed by those of the `layers`."""
    flaws = _flaws(parts)
    rejected = rejected | {places[row]: f"has an embedding that {flaw}" for row, flaw in flaws.items()}
    output, *inner = (np.delete(vectors, list(flaws), axis=0) for vectors in parts)
    return Embedded(output, rejected, dict(zip(layers, inner, strict=True)))
