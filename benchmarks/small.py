"""A small sweep from the command line and a cold cache, beside the same sweep on Ray, and with a plug-in.

The sweep has twelve cells with four methods each. Give it a table of labels and a file of their embeddings.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.cells import TWELVE
from benchmarks.command import measure

ROUNDS = 3
PLUG_IN = """
import torch

class Nearest:
    def fit(self, primitives):
        self.means = {kind: primitives.tangent(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return -torch.cdist(points, self.means[kind])
"""


def seconds(labels: Path, embeddings: Path, *options: str, fourth: str = "gls_pair") -> float:
    sweep = {
        "models": {"model": {"encoder": "precomputed", "path": str(embeddings.absolute())}},
        "datasets": {"data": {"format": "table", "path": str(labels.absolute())}},
        "experiments": {"main": TWELVE | {"methods": ["gde_pair", "gde_prim", "int_prim", fourth]}},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.yaml").write_text(json.dumps(sweep))
        Path(folder, "mine.py").write_text(PLUG_IN)
        return measure("sweep", "small.yaml", *options, folder=Path(folder)).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("embeddings", type=Path)
    files = vars(parser.parse_args()).values()
    rounds = [
        (seconds(*files), seconds(*files, "--ray"), seconds(*files, fourth="mine:Nearest")) for _ in range(ROUNDS)
    ]
    here, on_ray, plugged = map(statistics.median, zip(*rounds, strict=True))
    print(f"In its own process: {here:.1f} s. On Ray: {on_ray:.1f} s. That is {here / on_ray:.2f} of the time.")
    print(f"With a plug-in as the fourth method: {plugged:.1f} s, or {plugged / here:.2f} times as long.")


if __name__ == "__main__":
    main()
