"""How far the 16-bit stand-in's vectors lie from those of the paper's CLIP-L in float32, and how much quicker it is.

The checkout must be on `PYTHONPATH`, because the stand-in is loaded as a plug-in.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch

from orchestrator.sweepfile.load import load_sweep
from tasks.checkpoints.guard import content_digest
from tasks.encoders.base import EncoderSpec, Lookup
from tasks.encoders.interface import Embedded, Mode
from tasks.encoders.running.embedder import Embedder
from tasks.hardware.cores import usable_cores
from tasks.memory import reuse_freed_memory

SWEEP = Path(__file__).parents[2] / "sweeps/paper-beyond.yaml"


def embed(overrides: list[str], files: list[bytes], prompts: list[str]) -> tuple[Embedded, Embedded, float]:
    """Return the vectors of the files and of the prompts, and the seconds that one image took."""
    spec, device = load_sweep(SWEEP, overrides).models["clip-l"], torch.device("cpu")
    assert isinstance(spec, EncoderSpec)
    weights = spec.identify(Lookup(content_digest, Path(), online=True))
    embedder = Embedder(spec.load(weights, device), device, usable_cores())
    embedder.profile()
    began = time.perf_counter()
    images = embedder.images(files, Mode())
    seconds = (time.perf_counter() - began) / len(files)
    return images, embedder.texts(prompts), seconds


def largest_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest value of one minus the cosine between two matrices' corresponding rows."""
    return 1 - torch.cosine_similarity(torch.tensor(first).double(), torch.tensor(second).double()).min().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="folders of JPEG files")
    parser.add_argument("--images", type=int, default=16, help="how many to draw at random from each folder")
    options = parser.parse_args()
    reuse_freed_memory()
    drawn = (random.Random(0).sample(sorted(folder.rglob("*.jpg")), options.images) for folder in options.folders)
    files = [path.read_bytes() for paths in drawn for path in paths]
    prompts = ["an image of a faux fur sandals", "A picture of landbird"]
    stand_in = Path(__file__).with_name("stand-in.txt").read_text().strip()
    rounded, texts, quick = embed([stand_in], files, prompts)
    exact, exact_texts, slow = embed([], files, prompts)
    print(f"The largest value of 1 - cosine over {len(files)} images:")
    for layer, vectors in exact.parts.items():
        print(f"  {f'layer {layer}' if layer else 'output'}: {largest_distance(vectors, rounded.parts[layer]):.1e}")
    print(f"Over {len(prompts)} prompts it is {largest_distance(exact_texts.vectors, texts.vectors):.1e}.")
    print(f"An image takes {quick:.2f} s, against {slow:.2f} s in float32. That is {slow / quick:.1f} times as fast.")


if __name__ == "__main__":
    main()
