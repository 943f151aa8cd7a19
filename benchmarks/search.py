"""The precision of `orch search` on a dataset's unseen pairs, and how well its probabilities are calibrated.

Each fit searches all test images for each pair that is unseen in the test split. The dataset is a table with a split,
and each model is a file of its embeddings. A model whose file has prompts also searches zero-shot.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from orchestrator.commands.predict import wanted_classes
from tasks.encoders.precomputed import EmbeddingFile
from tasks.model.fitted_model import FittedModel, load_fitted
from tasks.study.choices import layer_number

TOP, BINS = 10, 10


def fit(labels: Path, embeddings: Path, experiment: dict[str, str], folder: Path) -> FittedModel:
    sweep = {
        "models": {"model": {"encoder": "precomputed", "path": str(embeddings)}},
        "datasets": {"data": {"format": "table", "path": str(labels)}},
        "experiments": {"main": experiment},
    }
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    command = [Path(sys.executable).with_name("orch"), "fit", "sweep.yaml", "--output", "fitted", "--cache", "cache"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return load_fitted(folder / "fitted")


def measure(model: FittedModel, file: EmbeddingFile, table: pl.DataFrame) -> str:
    test, seen = table.filter(split="test"), set(table.filter(split="train").select("attr", "obj").rows())
    vectors = np.hstack([file.images(test["image"].to_list(), layer_number(part)) for part in model.parts])
    pairs, guesses = test.select("attr", "obj").rows(), model.guesses(vectors, len(model.classes))
    scores = [{guess[:2]: guess.score for guess in of_image} for of_image in guesses]
    by_probability, by_score, precisions = [], [], []
    for pair in sorted(set(pairs) - seen):
        relevant = np.array([true == pair for true in pairs])
        odds = model.log_odds(vectors, wanted_classes(model, *pair))
        by_probability.append(average_precision_score(relevant, odds))
        by_score.append(average_precision_score(relevant, [by_pair[pair] for by_pair in scores]))
        precisions.append(relevant[np.argsort(-odds)[:TOP]].mean())
    sureness = np.concatenate([block.classes.amax(dim=1) for block in model.probabilities(vectors)])
    right = np.array([of_image[0][:2] == pair for of_image, pair in zip(guesses, pairs, strict=True)])
    error = sum(abs((sureness - right)[part].sum()) for part in np.array_split(sureness.argsort(), BINS)) / len(right)
    return (
        f"{len(precisions)} pairs: mean average precision {np.mean(by_probability):.2f} (by raw scores "
        f"{np.mean(by_score):.2f}), precision of the top {TOP} {np.mean(precisions):.2f}, calibration error {error:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a CSV file with the columns image, attr, obj and split")
    parser.add_argument("embeddings", type=Path, nargs="+", help="the .npz file of each model")
    arguments = parser.parse_args()
    table = pl.read_csv(arguments.labels, infer_schema=False)
    for path in arguments.embeddings:
        traits, _ = (file := EmbeddingFile(path)).header()
        experiments = [{"methods": "zs_pair"}] if traits.has_text else []
        experiments.append({"methods": "gls_pair"})
        if traits.layers:
            experiments.append({"methods": "gls_pair", "features": "all"})
        for experiment in experiments:
            with tempfile.TemporaryDirectory() as folder:
                model = fit(arguments.labels.absolute(), path.absolute(), experiment, Path(folder))
            print(f"{path.stem}, {' '.join(experiment.values())}, {measure(model, file, table)}")


if __name__ == "__main__":
    main()
