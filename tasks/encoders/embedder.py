"""Embedding images and prompts with a loaded encoder, in batches that fit the device."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tasks.encoders.interface import Embedded, Part, Profile, flawed_rows
from tasks.encoders.models.base import Encoder
from tasks.encoders.models.layers import blaming_preprocess, image_blocks
from tasks.errors import WeightsError, first_line
from tasks.hardware.devices import is_out_of_memory, release_gpu_memory, thread_pool, use_threads
from tasks.images.decoding import Input, Rendering, model_input
from tasks.matrices import forbid_reduced_float32

T = TypeVar("T")

_LOG = logging.getLogger(__name__)

LEAST_COSINE = 0.999  # between a model's vectors in float16 and in float32, if it is to run in float16
LEAST_IMAGES_TO_COMPILE = 30_000  # compiling takes 5 to 9 s, and then saves a fifth of the forward pass
_GPU_BATCHES = {30 << 30: 256, 14 << 30: 128, 0: 64}  # the least GPU memory in bytes, and the batch size for it
_CORE_BATCH, _CPU_BATCH = 4, 16  # for one core, and for all together. Larger batches are no quicker
_FINGERPRINT_WIDTH = 64


class Forward:
    """The batched forward pass of one tower, whose inputs are converted to `dtype` if that is given.

    Attributes:
        batch_size: It starts at `full_size`, and is halved whenever the GPU's memory runs out.
    """

    def __init__(self, tower: Callable[[Any], Any], dtype: torch.dtype | None, full_size: int) -> None:
        self._tower, self._dtype = tower, dtype
        self.batch_size = self.full_size = full_size
        self._has_compiled = self._is_compiler_working = self._is_full_batch = False

    def __call__(self, count: int, inputs: Callable[[slice], Any], finish: Callable[[Any], T]) -> list[T]:
        """Run the tower on the `inputs` of each batch of `count` items, and return what `finish` makes of each."""
        results: list[T] = []
        start = 0
        while size := min(self.batch_size, count - start):
            try:
                results.append(finish(self._run(inputs(slice(start, start + size)))))
                start += size
                continue
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = size // 2
            release_gpu_memory()  # not in the `except` block, where the traceback keeps the tensors alive
        return results

    def compile_blocks(self, network: nn.Module) -> None:
        """Compile the blocks of the tower, whose float32 original is `network`. Only the first call has an effect.

        A transformer's blocks are alike, so the compiler works on one, and takes seconds. A whole tower takes minutes.
        """
        if self._has_compiled or not isinstance(self._tower, nn.Module):
            return
        self._has_compiled = self._is_compiler_working = True
        with suppress(WeightsError):  # its blocks cannot be found
            kinds = tuple({type(block) for block in image_blocks(network)})
            for block in self._tower.modules():
                if isinstance(block, kinds):
                    block.forward = partial(self._run_block, block.forward, torch.compile(block.forward, dynamic=False))

    def _run(self, inputs: Any) -> Any:
        self._is_full_batch = len(inputs) == self.full_size  # another size would be compiled anew
        try:
            return self._tower(inputs.to(self._dtype) if self._dtype else inputs)
        finally:
            self._is_full_batch = False

    def _run_block(self, plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_full_batch and self._is_compiler_working:
            try:
                return compiled(*args, **kwargs)
            except Exception as error:  # the compiler needs tools that may be missing, and can't trace every model
                _LOG.warning("The image tower goes on uncompiled: %s", first_line(error))
                self._is_compiler_working = False
        return plain(*args, **kwargs)


class Embedder:
    """A runner of one encoder on one device. Several threads may call it at once.

    On a CPU each of the `threads` runs a batch of its own, which is quicker than dividing each matrix product among
    them. With `quick_resize`, images are resized by torch even if the model's library uses PIL.

    Attributes:
        recipe: How `decode` prepares an image, or None if the model's own transform does.
        concerns: Warnings for the user. Each completes a sentence that starts with the model's name.
    """

    def __init__(self, encoder: Encoder, device: torch.device, threads: int, *, quick_resize: bool = False) -> None:
        self.encoder, self.device, self.concerns = encoder, device, list[str]()
        self.recipe = None if encoder.own_transform else encoder.preprocess
        if quick_resize and encoder.preprocess:
            self.recipe = replace(encoder.preprocess, by_torch=True)
        self._threads, self._pool, self._lock = threads, thread_pool(threads), threading.RLock()
        self._is_parallel = device.type == "cpu" and encoder.thread_safe
        self._forwards: dict[str, Forward] = {}
        forbid_reduced_float32()  # convolutions default to TensorFloat-32, and a plug-in may have allowed more

    @torch.inference_mode()
    def profile(self) -> Profile:
        """Try the model on fixed inputs, and return its profile.

        Raises:
            WeightsError: If the model fails on the output of its own preprocessing.
        """
        encoder, pixels = self.encoder, self.encoder.sample_inputs()
        try:
            with blaming_preprocess(pixels):
                encoder.require_repeatable()
                parts = encoder.vectors(encoder.tower(pixels.to(self.device)))
        finally:
            encoder.guard.check()
        texts = list(encoder.text_tower(["a photo"]).float()) if encoder.has_text else []
        prints = {part: _fingerprint([*parts[part], *texts]) for part in parts if part not in encoder.layers}
        recipe = self.recipe and self.recipe.canonical()
        return Profile(encoder.curvature, self.device.type, recipe, prints, encoder.has_unhashed_weights)

    @torch.inference_mode()
    def forward(self, precision: str) -> Forward:
        """Return the forward pass for a precision. float32 stands in for float16 on a CPU, and if float16 is unfit."""
        with self._lock:
            if precision not in self._forwards:
                dtype, size = getattr(torch, precision), _CORE_BATCH if self._is_parallel else _CPU_BATCH
                if self.device.type == "cuda":
                    memory = torch.cuda.get_device_properties(self.device).total_memory
                    size = next(batch for least, batch in _GPU_BATCHES.items() if memory >= least)
                elif precision == "float16":
                    dtype = torch.float32
                self._forwards[precision] = Forward(self.encoder.tower_in(dtype), dtype, size)
                if dtype == torch.float16 and not self._agrees_with_float32(precision):
                    self.concerns.append("computes in float32, as it gives other vectors in float16")
                    self._forwards[precision] = self.forward("float32")
            return self._forwards[precision]

    def decode(self, files: Sequence[bytes | None], rendering: Rendering) -> list[Input]:
        """Decode image files in this process, on all its threads."""
        prepare = self.recipe.levels if self.recipe else lambda image: np.asarray(self.encoder.transform(image))
        return list(self._pool.map(partial(model_input, rendering=rendering, prepare=prepare), files))

    def images(self, inputs: Sequence[Input], precision: str, total: int = 0) -> Embedded:
        """Embed decoded images. One that overflows half precision is embedded again in float32.

        `total` is the number of images that the device is to embed in all. It decides whether to compile the tower.
        """
        rejected = {place: each for place, each in enumerate(inputs) if isinstance(each, str)}
        usable = {place: each for place, each in enumerate(inputs) if not isinstance(each, str)}
        if not usable:
            return Embedded({}, rejected)
        if self.device.type == "cuda" and total >= LEAST_IMAGES_TO_COMPILE:
            with self._lock:
                self.forward(precision).compile_blocks(self.encoder.network)
        images = list(usable.values())
        parts = self._vectors(images, precision)
        for row in _flaws(parts) if precision != "float32" else ():
            for part, exact in self._vectors([images[row]], "float32").items():
                parts[part][row] = exact[0]
        return _without_flawed_rows(parts, list(usable), rejected)

    def patches(self, images: Sequence[NDArray[Any]], precision: str) -> Tensor:
        """Return the `(n, patches, d)` patch features of decoded images, on the device."""
        encoder = self.encoder
        patches = torch.cat(self._run(images, precision, lambda returned: encoder.patches(encoder.features(returned))))
        return patches if precision == "float32" or patches.isfinite().all() else self.patches(images, "float32")

    @torch.inference_mode()
    def texts(self, prompts: Sequence[str]) -> Embedded:
        """Embed prompts, always in float32. Sorted prompts are quickest, as neighbours share their prefixes."""
        use_threads(self._threads)
        forward = Forward(self.encoder.text_tower, None, len(prompts))
        with self._lock:
            vectors = torch.cat(forward(len(prompts), prompts.__getitem__, Tensor.float)).cpu().numpy()
        self.encoder.guard.check()
        return _without_flawed_rows({None: vectors}, range(len(prompts)), {})

    def forget_memory_limits(self) -> None:
        """Go back to full batches, after other work that filled the device's memory has ended."""
        for forward in self._forwards.values():
            forward.batch_size = forward.full_size

    def close(self) -> None:
        """Drop the batches that have yet to start, so that an interruption need not wait for them."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _vectors(self, images: Sequence[NDArray[Any]], precision: str) -> dict[Part, NDArray[np.float32]]:
        batches = self._run(images, precision, self.encoder.vectors)
        return {part: np.concatenate([batch[part].cpu().numpy() for batch in batches]) for part in batches[0]}

    def _run(self, images: Sequence[NDArray[Any]], precision: str, finish: Callable[[Any], T]) -> list[T]:
        """Return what `finish` makes of the tower's features of each batch of the images."""
        if len({image.shape for image in images}) > 1:
            raise WeightsError("its inputs differ in size from image to image. Give it a `preprocess`.")
        forward = self._forwards.get(precision) or self.forward(precision)
        prepare: Callable[[Tensor], Tensor] = self.recipe.normalise if self.recipe else nn.Identity()

        @torch.inference_mode()
        def run(some: Sequence[NDArray[Any]]) -> list[T]:
            # From pinned memory a GPU copies by itself. This thread fills it while another one's batch is computed.
            kind = torch.from_numpy(some[0]).dtype
            staged = torch.empty((len(some), *some[0].shape), dtype=kind, pin_memory=self.device.type == "cuda")
            np.stack(some, out=staged.numpy())
            with nullcontext() if self._is_parallel else self._lock:
                return forward(len(some), lambda rows: prepare(staged[rows].to(self.device, non_blocking=True)), finish)

        if self._is_parallel:
            batches = [images[start : start + _CORE_BATCH] for start in range(0, len(images), _CORE_BATCH)]
            results = [result for each in self._pool.map(run, batches) for result in each]
        else:
            use_threads(self._threads)
            results = run(images)
        self.encoder.guard.check()
        return results

    def _agrees_with_float32(self, precision: str) -> bool:
        pixels = self.encoder.sample_inputs().to(self.device)
        exact = self.encoder.vectors(self.encoder.tower(pixels.clone()))
        with suppress(RuntimeError):  # an operation may have no kernel for half precision
            found = self._forwards[precision](len(pixels), pixels.__getitem__, self.encoder.vectors)
            halves = {part: torch.cat([batch[part] for batch in found]) for part in exact}
            return all(torch.cosine_similarity(halves[part], exact[part]).min() >= LEAST_COSINE for part in exact)
        return False


def _fingerprint(vectors: Sequence[Tensor]) -> list[float]:
    return torch.cat([vector[:: max(len(vector) // _FINGERPRINT_WIDTH, 1)] for vector in vectors]).nan_to_num().tolist()


def _flaws(parts: Mapping[Part, NDArray[np.float32]]) -> dict[int, str]:
    """Describe each row that is zero or not finite in any part."""
    return {row: flaw for vectors in parts.values() for row, flaw in flawed_rows(vectors).items()}


def _without_flawed_rows(
    parts: Mapping[Part, NDArray[np.float32]], places: Sequence[int], rejected: dict[int, str]
) -> Embedded:
    """Return the usable rows of `parts`. `places` holds the index of each row's input."""
    flaws = _flaws(parts)
    rejected = rejected | {places[row]: f"has an embedding that {flaw}" for row, flaw in flaws.items()}
    return Embedded({part: np.delete(vectors, list(flaws), axis=0) for part, vectors in parts.items()}, rejected)
