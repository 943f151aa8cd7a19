"""A search of 30 trials beside a grid of 150, over three settings of the paper's whitened methods.

Give it the folder of a dataset in the `czsl` format, and a file of its embeddings with the prompts of `paper.yaml`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import polars as pl
import yaml

from benchmarks.command import measure

TUNED = Path(__file__).parents[1] / "sweeps/paper-tuned.yaml"
SAMPLES = {"temperature": 5, "shrinkage": 6, "strength": 5}


def sweep_of(dataset: Path, embeddings: Path, *, as_grid: bool) -> dict:
    """Return the experiment `whitened` of `paper-tuned.yaml` as a sweep of its own."""
    tuned = yaml.safe_load(TUNED.read_text())
    experiment = tuned["experiments"]["whitened"]
    if as_grid:
        del experiment["search"]
        for name, samples in SAMPLES.items():
            experiment[name]["tune"]["samples"] = samples
    return {
        "prompts": tuned["prompts"],
        "models": {experiment["models"]: {"encoder": "precomputed", "path": str(embeddings.absolute())}},
        "datasets": {experiment["datasets"]: {"format": "czsl", "path": str(dataset.absolute())}},
        "experiments": {"whitened": experiment},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("embeddings", type=Path)
    files, seconds = vars(parser.parse_args()).values(), {}
    for name in ("search", "grid"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tuning.yaml").write_text(json.dumps(sweep_of(*files, as_grid=name == "grid")))
            seconds[name] = measure("sweep", "tuning.yaml", folder=Path(folder)).seconds
            chosen = pl.read_parquet(Path(folder, "results/tuning/trials.parquet")).filter("chosen")
        print(f"The {name}: {seconds[name]:.0f} s", chosen.select("method", *SAMPLES, "metric", "value"), sep="\n")
    print(f"The search takes {seconds['search'] / seconds['grid']:.2f} of the grid's time.")


if __name__ == "__main__":
    main()
