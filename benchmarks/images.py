"""Images a second from JPEG files, without Ray, beside the paper's loop and the usual harness.

It runs on the CPU. `benchmarks.gpu` measures the same ways on a GPU.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.photos import write_photos
from benchmarks.vit import SIZES, ViT
from tasks.encoders.interface import Mode
from tasks.encoders.models.base import Encoder
from tasks.encoders.running.embedder import Embedder
from tasks.encoders.running.forward import batch_size_for
from tasks.images.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess
from tasks.memory import reuse_freed_memory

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


def compare(name: str, paths: Sequence[Path]) -> None:
    torch.manual_seed(0)
    encoder = Encoder(ViT(*SIZES[name]), Preprocess())
    ways = {
        "the paper's loop": partial(loader_loop, encoder.tower, CPU, 0),
        "the usual harness": partial(loader_loop, encoder.tower, CPU, 4),
        "forward pass alone": partial(forward_alone, encoder.tower, CPU, torch.float32),
        "orch": partial(through_embedder, Embedder(encoder, CPU, torch.get_num_threads()), Mode(), 0),
    }
    print(f"{name}, random weights:")
    rates = []
    for way, run in ways.items():
        run(paths[:4])
        began = time.perf_counter()
        run(paths)
        rates.append(len(paths) / (time.perf_counter() - began))
        print(f"  {way:<20} {rates[-1]:8,.1f} images/s, {rates[-1] / rates[0]:6.2f} times the paper's loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=["ViT-B/16"])
    parser.add_argument("--images", type=int, default=128)
    options = parser.parse_args()
    reuse_freed_memory()  # as a worker does
    print(f"On the CPU, with {torch.get_num_threads()} threads.")
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), options.images)
        for name in options.models:
            compare(name, paths)


if __name__ == "__main__":
    main()
