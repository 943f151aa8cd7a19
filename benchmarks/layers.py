"""What taking three inner layers adds to the time of embedding, with DINOv2-small on the CPU."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.photos import picture
from orchestrator.cache.store import Cache
from tasks.encoders.base import Lookup
from tasks.encoders.interface import Mode
from tasks.encoders.running.embedder import Embedder
from tasks.encoders.transformers import TransformersSpec
from tasks.hardware.cores import usable_cores
from tasks.memory import reuse_freed_memory

IMAGES, ROUNDS, LAYERS = 16, 9, (2, 6, 9)


def embedder_with(layers: tuple[int, ...], cache: Cache) -> Embedder:
    spec = TransformersSpec(encoder="transformers", name="facebook/dinov2-small", layers=layers)
    weights, device = spec.identify(Lookup(cache.file_digest, cache.downloads, online=True)), torch.device("cpu")
    return Embedder(spec.load(weights, device), device, usable_cores())


def seconds(embedder: Embedder, files: list[bytes]) -> float:
    began = time.perf_counter()
    embedder.images(files, Mode())
    return time.perf_counter() - began


def main() -> None:
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        plain, layered = (embedder_with(layers, Cache(Path(folder))) for layers in ((), LAYERS))
    files = list(map(picture, range(IMAGES)))
    ratios = [seconds(layered, files) / seconds(plain, files) for _ in range(ROUNDS)]  # in turns, as speed drifts
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f} in {ROUNDS} rounds"
    print(f"With the layers {LAYERS}, embedding takes {statistics.median(ratios):.2f} times as long ({spread}).")


if __name__ == "__main__":
    main()
