"""Images a second from JPEG files on the CPU, without Ray, beside the paper's loop and the processor's peak.

The models are open_clip's, with random weights. `benchmarks.gpu` uses the same loops on a GPU.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.photos import write_photos
from benchmarks.vit import SIZES
from tasks.encoders.interface import Mode
from tasks.encoders.models.base import Encoder
from tasks.encoders.running.embedder import Embedder
from tasks.encoders.running.forward import batch_size_for, least_seconds
from tasks.images.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess
from tasks.memory import reuse_freed_memory

_SIDE = 4096
CPU = torch.device("cpu")
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
)


def collate(paths: Sequence[Path]) -> Tensor:
    return torch.stack([TRANSFORM(Image.open(path).convert("RGB")) for path in paths])


def loader_loop(model: nn.Module, device: torch.device, workers: int, paths: Sequence[Path]) -> np.ndarray:
    """With no workers, the paper's loop in float32. With some, the usual harness, which autocasts on a GPU."""
    batches = DataLoader(paths, batch_size=64, num_workers=workers, collate_fn=collate)
    with torch.inference_mode(), torch.autocast(device.type, enabled=device.type == "cuda" and workers > 0):
        return torch.cat([model(batch.to(device)).float().cpu() for batch in batches]).numpy()


def through_embedder(embedder: Embedder, mode: Mode, images_left: int, paths: Sequence[Path]) -> np.ndarray:
    """As an actor is called: with two requests at a time."""

    def request(start: int) -> np.ndarray:
        return embedder.images([path.read_bytes() for path in paths[start : start + size]], mode, images_left).vectors

    size = 512 if embedder.device.type == "cuda" else 16
    with ThreadPoolExecutor(2) as callers:
        return np.concatenate(list(callers.map(request, range(0, len(paths), size))))


def forward_alone(
    tower: Callable[[Tensor], Tensor], device: torch.device, dtype: torch.dtype, paths: Sequence[Path]
) -> np.ndarray:
    size = min(batch_size_for(device), len(paths)) if device.type == "cuda" else 4
    pixels = torch.randn(size, 3, 224, 224, device=device, dtype=dtype)
    with torch.inference_mode():
        return torch.cat([tower(pixels) for _ in range(0, len(paths), len(pixels))]).float().cpu().numpy()


def measure(name: str, precision: str | None, paths: Sequence[Path]) -> tuple[float, np.ndarray]:
    """Return the images a second and the vectors of orch in a precision, or with None of the paper's loop."""
    import open_clip

    logging.disable(logging.WARNING)  # it would warn of the random weights
    torch.manual_seed(0)
    tower = open_clip.create_model(f"{name.replace('/', '-')}-quickgelu").visual.eval()
    run = partial(loader_loop, tower, CPU, 0)
    if precision:
        reuse_freed_memory()  # as a worker does
        (embedder := Embedder(Encoder(tower, Preprocess()), CPU, torch.get_num_threads())).profile()
        run = partial(through_embedder, embedder, Mode(precision), 0)
    run(paths[:8])
    began, vectors = time.perf_counter(), run(paths)
    return len(paths) / (time.perf_counter() - began), vectors


def operations(name: str) -> int:
    """Return the floating-point operations in the matrix products of one image's whole forward pass."""
    width, depth, _, patch = SIZES[name]
    tokens = 1 + (224 // patch) ** 2
    return 2 * tokens * width * (3 * patch**2 + depth * (12 * width + 2 * tokens))


def peak(precision: str) -> float:
    """Return the most operations a second that torch or NumPy reaches in a large matrix product, on all cores."""
    matrix = torch.randn(_SIDE, _SIDE, dtype=getattr(torch, precision))
    products = [partial(torch.matmul, matrix, matrix)]
    if precision == "float32":
        products.append(partial(np.matmul, matrix.numpy(), matrix.numpy()))
    return 2 * _SIDE**3 / min(least_seconds(product) for product in products for _ in range(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--images", type=int, default=64)
    options = parser.parse_args()
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    peaks = {precision: peak(precision) for precision in ("float32", *(["bfloat16"] if has_bfloat16 else []))}
    for precision, most in peaks.items():
        print(f"The peak of {torch.get_num_threads()} threads in {precision}: {most / 1e9:.0f} GFLOP/s")
    # Each way gets a new process, so that it inherits nothing of another's allocator or threads.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        paths = write_photos(Path(folder), options.images)
        for name in options.models:
            baseline, expected = processes.submit(measure, name, None, paths).result()
            share = baseline * operations(name) / peaks["float32"]
            print(f"{name}: the paper's loop {baseline:.2f} images/s, {share:.0%} of the peak")
            for precision, most in peaks.items():
                rate, vectors = processes.submit(measure, name, precision, paths).result()
                error = (np.linalg.norm(vectors - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
                print(
                    f"  orch in {precision}: {rate:.2f} images/s, {rate / baseline:.2f} times as fast, "
                    f"{rate * operations(name) / most:.0%} of the peak; vectors differ by at most {error:.0e}"
                )


if __name__ == "__main__":
    main()
