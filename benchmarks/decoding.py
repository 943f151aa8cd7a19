"""One core's work on an image, from a JPEG's bytes to what a GPU is sent, by the decoders `pil` and `uint8`.

With `--model`, a transformers model then shows how close the two decoders' embeddings are.
"""

import argparse
import io
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.photos import picture
from tasks.checkpoints.guard import content_digest
from tasks.encoders.interface import Mode
from tasks.encoders.models.base import Encoder
from tasks.encoders.running.embedder import Embedder
from tasks.encoders.running.pixels import Decoder
from tasks.images.preprocess import Preprocess
from tasks.memory import reuse_freed_memory

SIZES = {"UT-Zappos": (136, 102), "CelebA": (178, 218), "the web": (520, 390)}
RECIPES = {"the authors' preprocessing": Preprocess(256, 224, squash=True), "CLIP's": Preprocess(224, 224)}
BATCH, ROUNDS = 64, 9


def jpegs_of(images: Sequence[Image.Image], size: tuple[int, int]) -> list[bytes]:
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.convert("RGB").resize(size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=88)
    return [file.getvalue() for file in files]


def milliseconds(ways: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return the median processor time of each way for an image. They take turns, as a machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, run in ways.items():
            began = time.process_time()
            run()
            times[name].append(1000 * (time.process_time() - began) / BATCH)
    return {name: float(np.median(seconds)) for name, seconds in times.items()}


def least_cosine(embedder: Embedder, files: Sequence[bytes]) -> float:
    exact, quick = (embedder.images(files, Mode(decoder=name)).vectors.astype(float) for name in ("pil", "uint8"))
    return float((np.vecdot(exact, quick) / np.linalg.norm(exact, axis=1) / np.linalg.norm(quick, axis=1)).min())


def load_model(name: str) -> Embedder:
    from tasks.encoders.base import Lookup
    from tasks.encoders.transformers import TransformersSpec

    spec = TransformersSpec(encoder="transformers", name=name, preprocess={"resize": 256, "squash": True, "crop": 224})
    device = torch.device("cpu")
    return Embedder(spec.load(spec.identify(Lookup(content_digest, Path(), online=True)), device), device, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files; by default, synthetic pictures")
    parser.add_argument("--model", nargs="*", default=[], help="such as facebook/dinov2-small")
    options = parser.parse_args()
    reuse_freed_memory()  # as a worker does
    torch.set_num_threads(1)
    paths = sorted(options.photos.rglob("*.jpg")) if options.photos else []
    sources = paths[:: max(len(paths) // BATCH, 1)][:BATCH] or [io.BytesIO(picture(seed)) for seed in range(BATCH)]
    batches = {name: jpegs_of(list(map(Image.open, sources)), size) for name, size in SIZES.items()}
    for title, recipe in RECIPES.items():
        print(f"With {title}, in ms an image:")
        decoder = Decoder(Encoder(nn.Identity(), recipe), torch.device("cpu"), threads=1)
        for name, files in batches.items():
            stage = partial(decoder.stage, dict(enumerate(files)))
            took = milliseconds({"pil": partial(stage, None), "uint8": partial(stage, recipe)})
            print(
                "  {} x {} ({}): ".format(*SIZES[name], name)
                + f"pil {took['pil']:.2f}, uint8 {took['uint8']:.2f}, {took['pil'] / took['uint8']:.1f} times faster"
            )
    for model in options.model:
        embedder = load_model(model)
        cosines = ", ".join(f"{name} {least_cosine(embedder, files):.6f}" for name, files in batches.items())
        print(f"The least cosine between the two embeddings by {model}, of {BATCH} images: {cosines}")


if __name__ == "__main__":
    main()
