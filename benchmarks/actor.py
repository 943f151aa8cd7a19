"""Images a second from JPEG files, through Ray and an encoder actor into the cache, beside the bare forward pass."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.photos import write_photos
from orchestrator.commands.session import Session
from orchestrator.commands.sweep import compute_sweep
from orchestrator.ray_options import RayOptions
from orchestrator.sweepfile.load import load_sweep
from tasks.memory import reuse_freed_memory

IMAGES, ROUNDS = 320, 3
BATCH_SIZES = (1, 2, 4, 8, 16, 64)
SWEEP = "models: {dino: {encoder: transformers, name: ./model}}\ndatasets: {photos: {format: table, path: labels.csv}}"


def write_study(folder: Path) -> torch.nn.Module:
    """A sweep of DINOv2-small's architecture, with random weights, over synthetic photographs."""
    transformers.logging.disable_progress_bar()
    model = transformers.Dinov2Model(transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
    model.save_pretrained(folder / "model")
    transformers.BitImageProcessor(size={"shortest_edge": 256}, crop_size=224).save_pretrained(folder / "model")
    paths = write_photos(folder, IMAGES)
    rows = [f"{path.name},a{n % 2},o{n % 3},{'train' if n % 5 else 'test'}" for n, path in enumerate(paths)]
    (folder / "labels.csv").write_text("\n".join(["image,attr,obj,split", *rows]))
    (folder / "study.yaml").write_text(SWEEP)
    return model.eval()


@torch.inference_mode()
def bare_rate(model: torch.nn.Module, batch_size: int, count: int) -> float:
    pixels = torch.randn(batch_size, 3, 224, 224)
    model(pixel_values=pixels[:4])
    began = time.perf_counter()
    for _ in range(count // batch_size):
        model(pixel_values=pixels)
    return count / (time.perf_counter() - began)


def actor_rate(folder: Path) -> float:
    """From the first file read to the last shard written. Loading the model is not counted, on either side."""
    with Session(RayOptions(cpu=True)) as session:
        sweep = load_sweep(folder / "study.yaml")
        run, _ = compute_sweep(sweep, folder, folder / "cache", session, only=(), force=True)
    (timing,) = json.loads((run / "run.json").read_text())["timings"]["embedding"]
    return timing["images"] / timing["seconds"]


def main() -> None:
    reuse_freed_memory()  # the baseline gets the allocator of a worker too
    with tempfile.TemporaryDirectory() as name:
        model = write_study(folder := Path(name))
        rates = {size: bare_rate(model, size, 64) for size in BATCH_SIZES}
        print(f"DINOv2-small, random weights, on the CPU with {torch.get_num_threads()} threads.")
        print("Bare forward pass, by batch size: " + ", ".join(f"{size}: {rate:.1f}/s" for size, rate in rates.items()))
        best, ratios = max(rates, key=rates.__getitem__), []
        for _ in range(ROUNDS):  # in turns, as a machine's speed drifts; Ray is not running beside the baseline
            before = bare_rate(model, best, IMAGES // 2)
            through = actor_rate(folder)
            bare = (before + bare_rate(model, best, IMAGES // 2)) / 2
            ratios.append(through / bare)
            print(f"  bare {bare:.1f}/s, through the actor {through:.1f}/s: {ratios[-1]:.2f} times")
        print(f"Median: {statistics.median(ratios):.2f} times the bare forward pass")


if __name__ == "__main__":
    main()
