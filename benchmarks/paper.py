"""The whole grid of the paper's sweep on synthetic embeddings of the real sizes, against dense scoring alone.

It writes 9 GB of files, into the folder that is given or a temporary one.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.command import measure
from benchmarks.dense import dense_seconds
from benchmarks.synthetic import SIZES, labels_of, write_stored, write_table
from orchestrator import bundled
from orchestrator.sweepfile.load import load_sweep

MODELS = {
    "clip-l": (768, "spherical"),
    "dinov2-l": (1024, "euclidean"),
    "clip-b": (512, "spherical"),
    "meru-b": (512, "hyperbolic, curvature: 0.1"),
    "hycoclip-b": (512, "hyperbolic, curvature: 0.1"),
}
PAPER = bundled.FOLDER / "paper.yaml"


def write_data(folder: Path) -> list[str]:
    """Write what is not there yet, and return the options that point the sweep at it."""
    sweep, changes = load_sweep(PAPER), ["name=synthetic-paper"]
    for dataset in sweep.datasets:
        names = write_table(table := folder / f"{dataset}.csv", labels := labels_of(SIZES[dataset]))
        changes += [f"datasets.{dataset}.format=table", f"datasets.{dataset}.path={table}"]
        changes += [f"datasets.{dataset}.prompts.{kind}.phrases={{}}" for kind in ("in_pairs", "in_concepts")]
        for model, (width, _) in MODELS.items():
            if not (path := folder / f"{dataset}-{model}.npz").exists():
                write_stored(path, names, labels, width, sweep.prompts_for("main", dataset))
    for model, (_, geometry) in MODELS.items():
        changes.append(
            f"models.{model}={{encoder: precomputed, path: '{folder}/{{dataset}}-{model}.npz', geometry: {geometry}}}"
        )
    return [part for change in changes for part in ("--set", change)]


def main(folder: Path) -> None:
    run = measure("sweep", str(PAPER), *write_data(folder), folder=folder)
    cells = json.loads((folder / "results/synthetic-paper/run.json").read_text())["cells"]
    assert {cell["status"] for cell in cells} == {"computed"}, "the cache must be cold"
    scorings = {
        (c["cell"], method): (c["dataset"], MODELS[c["model"]][0])
        for c in cells
        if c["worlds"]
        for method in c["methods"]
    }
    dense = sum(
        count * dense_seconds(SIZES[dataset], width) for (dataset, width), count in Counter(scorings.values()).items()
    )
    print(f"SYNTHETIC embeddings: the accuracies mean nothing. {len({cell['cell'] for cell in cells})} cells.")
    print(f"orch sweep, all included: {run.seconds:,.0f} s, with a peak of {run.total:.1f} GiB in all its processes")
    print(f"{len(scorings)} dense scorings alone: {dense:,.0f} s, which is {dense / run.seconds:.0f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
