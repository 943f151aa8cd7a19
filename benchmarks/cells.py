"""Twelve cells of MIT-States size against the dense way; and how the time grows with the number of cells."""

import tempfile
from pathlib import Path

import yaml

from benchmarks.command import measure
from benchmarks.dense import dense_seconds
from benchmarks.synthetic import MIT_STATES, Size, labels_of, write_stored, write_table

WIDTH, ROUNDS = 768, 3
TWELVE = {
    "geometry": ["euclidean", "spherical", "hyperbolic"],
    "weighting": ["uniform", "sample"],
    "whitening": ["none", "paper"],
}
SMALL = Size(8, 8, 40, (8, 8), (400, 100, 100))


def seconds(size: Size, width: int, experiment: dict[str, object], *options: str) -> float:
    """Of one experiment, from the command line and a cold cache."""
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), labels_of(size)
        write_stored(folder / "vectors.npz", write_table(folder / "labels.csv", labels), labels, width)
        models, datasets = {"encoder": "precomputed", "path": "vectors.npz"}, {"format": "table", "path": "labels.csv"}
        sweep = {
            "models": {"synthetic": models},
            "datasets": {"synthetic": datasets},
            "experiments": {"main": experiment},
        }
        (folder / "synthetic.yaml").write_text(yaml.safe_dump(sweep))
        return measure("sweep", "synthetic.yaml", *options, folder=folder).seconds


def main() -> None:
    print("SYNTHETIC embeddings.")
    for _ in range(ROUNDS):
        ours, dense = seconds(MIT_STATES, WIDTH, dict(TWELVE)), 36 * dense_seconds(MIT_STATES, WIDTH)
        print(f"12 cells: {ours:.1f} s; their 36 dense scorings: {dense:,.0f} s, {dense / ours:.0f} times as long")
    on_ray = seconds(MIT_STATES, WIDTH, dict(TWELVE), "--ray")
    print(f"With --ray: {on_ray:.1f} s; the last dense figure is {dense / on_ray:.0f} times as long")
    few, many = (
        seconds(SMALL, 16, {"whitening": "paper", "strength": [n / count for n in range(count)], "methods": "gde_prim"})
        for count in (500, 5000)
    )
    print(f"500 small cells: {few:.1f} s; 5,000: {many:.1f} s, {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
