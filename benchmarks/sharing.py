"""A sweep of five models with one preprocessing, beside the same sweep with five that differ slightly.

The models are tiny and have random weights, so that decoding is most of the work, as it is on a large GPU.
"""

import json
import tempfile
from pathlib import Path

import transformers

from benchmarks.command import measure
from benchmarks.photos import write_photos

IMAGES, MODELS = 2000, 5


def write_study(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    for number in range(MODELS):
        transformers.Dinov2Model(config).save_pretrained(folder / f"model{number}")
        transformers.BitImageProcessor().save_pretrained(folder / f"model{number}")
    paths = write_photos(folder, IMAGES)
    rows = [f"{path.name},a{n % 2},o{n % 3},{'train' if n % 5 else 'test'}" for n, path in enumerate(paths)]
    (folder / "labels.csv").write_text("\n".join(["image,attr,obj,split", *rows]))


def run(folder: Path, *, alike: bool) -> float:
    """Run the sweep, print what it read and its memory, and return its seconds."""
    models = {}
    for number in range(MODELS):
        mean = 0.5 if alike else 0.4 + number / 100
        preprocess = {"resize": 256, "squash": True, "crop": 224, "mean": mean, "std": 0.25}
        models[f"model{number}"] = {"encoder": "transformers", "name": f"./model{number}", "preprocess": preprocess}
    sweep = {"models": models, "datasets": {"photos": {"format": "table", "path": "labels.csv"}}}
    (folder / "study.yaml").write_text(json.dumps(sweep | {"experiments": {"main": {"methods": "int_prim"}}}))
    measured = measure("sweep", "study.yaml", folder=folder)
    timings = json.loads((folder / "results/study/run.json").read_text())["timings"]["embedding"]
    reads, seconds = (sum(timing[name] for timing in timings) for name in ("images_read", "seconds"))
    print(
        f"{'One preprocessing' if alike else 'Five'}: {reads / IMAGES:g} reads an image, {seconds:.0f} s of embedding"
    )
    print(f"  the whole sweep: {measured.seconds:.0f} s, {measured.total:.1f} GiB")
    return measured.seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_study(Path(scratch))
        apart, together = (run(Path(scratch), alike=alike) for alike in (False, True))
    print(f"With one preprocessing, the sweep is {apart / together:.1f} times as fast")
