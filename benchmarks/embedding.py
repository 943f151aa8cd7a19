"""A whole `orch sweep` from JPEG files, beside a `DataLoader` script and Ray Data, which only embed the files.

Each program is timed as a whole process. The weights are random and the photographs synthetic. With a GPU, the default
is 40,000 images for each set of models; without one, it is 8 and 500 images for ViT-B/16. The exit status is 1 if
the programs' vectors differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import open_clip
import torch
import yaml
from safetensors.torch import save_file

from benchmarks.peers import MEAN, STD
from benchmarks.photos import write_photos
from tasks.encoders.embedder import LEAST_COSINE

ROOT, ORCH = Path(__file__).parents[1], (sys.executable, "-c", "from orchestrator.cli import main; main()")
# The paper's five models have the image towers of two ViT-L/14 and three ViT-B/16.
MODELS = {"ViT-L/14": ["ViT-L-14"], "ViT-B/16": ["ViT-B-16"], "five": ["ViT-L-14"] * 2 + ["ViT-B-16"] * 3}
# Of every eight images, three seen pairs have five for training, and `test` has two of those and the unseen pair.
ROWS = ["a,x,train", "a,y,train", "b,x,train", "a,x,train", "a,y,train", "a,x,test", "b,x,test", "b,y,test"]


def write_model(folder: Path, architecture: str) -> Path:
    folder.mkdir()
    config = open_clip.get_model_config(architecture)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def write_sweep(folder: Path, models: Sequence[Path], count: int) -> None:
    write_photos(folder, count)
    lines = (f"{row}.jpg,{ROWS[row % len(ROWS)]}" for row in range(count))
    (folder / "labels.csv").write_text("\n".join(["image,attr,obj,split", *lines]))
    preprocess = {"resize": 256, "squash": True, "crop": 224, "mean": MEAN, "std": STD}
    sweep = {
        "models": {each.name: {"encoder": "open_clip", "name": str(each), "preprocess": preprocess} for each in models},
        # The synthetic pictures repeat, in files that differ.
        "datasets": {"photos": {"format": "table", "path": "labels.csv", "accept_leaks": True}},
        "experiments": {"main": {"methods": ["gde_pair", "gde_prim", "int_prim"]}},
    }
    (folder / "photos.yaml").write_text(yaml.safe_dump(sweep))


def seconds_of(*command: str | Path, folder: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began


def compare(name: str, models: Sequence[Path], count: int) -> bool:
    """Print the three programs' times, and return whether their vectors agree."""
    with tempfile.TemporaryDirectory() as scratch:
        write_sweep(folder := Path(scratch), models, count)
        peers = {
            way: seconds_of(sys.executable, "-m", "benchmarks.peers", way, folder, folder / way, *models, folder=ROOT)
            for way in ("loader", "ray-data")
        }
        ours = seconds_of(*ORCH, "sweep", "photos.yaml", "--local", "--cache", "cache", folder=folder)
        timings = json.loads((folder / "results/photos/run.json").read_text())["timings"]["embedding"]
        seconds_of(*ORCH, "embed", "photos.yaml", "--local", "--cache", "cache", "--output", "out", folder=folder)
        vectors = np.hstack([np.load(folder / f"out/photos/{each.name}.npz")["image_embeddings"] for each in models])
        cosine = min(
            float(torch.cosine_similarity(torch.tensor(vectors), torch.tensor(np.load(folder / f"{way}.npy"))).min())
            for way in peers
        )
    print(
        f"{name}, {count:,} images: orch {ours:.1f} s, embedding {count / timings[0]['seconds']:,.1f} a second; "
        f"DataLoader {peers['loader']:.1f} s; Ray Data {peers['ray-data']:.1f} s. orch takes "
        f"{ours / peers['loader']:.2f} times the DataLoader's time. The least cosine is {cosine:.6f}",
        flush=True,
    )
    return cosine >= LEAST_COSINE


def main() -> int:
    has_gpu, parser = torch.cuda.is_available(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS) if has_gpu else ["ViT-B/16"])
    parser.add_argument("--images", nargs="+", type=int, default=[40_000] if has_gpu else [8, 500])
    options, agreed = parser.parse_args(), []
    print(f"On {torch.cuda.get_device_name() if has_gpu else 'the CPU'}, with RANDOM weights and SYNTHETIC images.")
    torch.manual_seed(0)
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            models = [write_model(Path(scratch, f"m{number}"), each) for number, each in enumerate(MODELS[name])]
            agreed += [compare(name, models, count) for count in options.images]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
