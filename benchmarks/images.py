"""Images a second from JPEG files, without Ray, beside the paper's loop and the usual harness.

It runs on the GPU if there is one, and needs only torch, torchvision, NumPy and PIL.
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

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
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


def loader_loop(model: nn.Module, workers: int, paths: Sequence[Path]) -> np.ndarray:
    """With no workers, the paper's loop in float32. With some, the usual harness, which autocasts on a GPU."""
    batches = DataLoader(paths, batch_size=64, num_workers=workers, collate_fn=collate)
    with torch.inference_mode(), torch.autocast(DEVICE.type, enabled=ON_GPU and workers > 0):
        return torch.cat([model(batch.to(DEVICE)).float().cpu() for batch in batches]).numpy()


def tuned(embedder: Embedder, mode: Mode, images_left: int, paths: Sequence[Path]) -> np.ndarray:
    """As an actor is called: with two requests at a time."""

    def request(start: int) -> np.ndarray:
        return embedder.images([path.read_bytes() for path in paths[start : start + size]], mode, images_left).vectors

    size = 512 if ON_GPU else 16
    with ThreadPoolExecutor(2) as callers:
        return np.concatenate(list(callers.map(request, range(0, len(paths), size))))


def forward_alone(tower: Callable[[Tensor], Tensor], dtype: torch.dtype, paths: Sequence[Path]) -> np.ndarray:
    pixels = torch.randn(batch_size_for(DEVICE) if ON_GPU else 4, 3, 224, 224, device=DEVICE, dtype=dtype)
    with torch.inference_mode():
        return torch.cat([tower(pixels) for _ in range(0, len(paths), len(pixels))]).float().cpu().numpy()


def compare(name: str, paths: Sequence[Path]) -> None:
    torch.manual_seed(0)
    encoder = Encoder(ViT(*SIZES[name]).to(DEVICE), Preprocess())
    embedder, few = Embedder(encoder, DEVICE, torch.get_num_threads()), paths[:512]
    modes = [Mode(), Mode("float16"), Mode("float16", "nvjpeg")] if ON_GPU else [Mode()]
    mode = embedder.choose_mode(modes, [path.read_bytes() for path in paths[: 64 if ON_GPU else 4]])
    dtype = getattr(torch, mode.precision)
    ways = {
        "the paper's loop": (partial(loader_loop, encoder.tower, 0), few),
        "the usual harness": (partial(loader_loop, encoder.tower, 4), paths[:2048]),
        "forward pass alone": (partial(forward_alone, encoder.tower_in(dtype), dtype), paths),
        "orch": (partial(tuned, embedder, mode, 0), paths),
    }
    if ON_GPU:
        ways["orch, once compiled"] = partial(tuned, embedder, mode, 10**9), paths
    print(f"{name}, random weights; orch chose {' and '.join(mode)}")
    exact, first = None, None
    for way, (run, inputs) in ways.items():
        run(inputs[: 512 if ON_GPU else 4])
        began = time.perf_counter()
        vectors = torch.nn.functional.normalize(torch.from_numpy(run(inputs)).double())
        rate = len(inputs) / (time.perf_counter() - began)
        exact, first = (vectors, rate) if exact is None else (exact, first)
        closeness = f", least cosine {float((vectors[: len(exact)] * exact).sum(dim=1).min()):.5f}" * ("orch" in way)
        print(f"  {way:<20} {rate:8,.1f} images/s, {rate / first:6.2f} times the paper's loop{closeness}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES) if ON_GPU else ["ViT-B/16"])
    parser.add_argument("--images", type=int, default=20_480 if ON_GPU else 128)
    options = parser.parse_args()
    reuse_freed_memory()  # as a worker does
    print(f"On {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}, with {torch.get_num_threads()} threads.")
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), options.images)
        for name in options.models:
            compare(name, paths)


if __name__ == "__main__":
    main()
