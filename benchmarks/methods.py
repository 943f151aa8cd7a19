"""A cell of VAW-CZSL's size with each fitted method, whose settings are chosen on `val`, beside one with `gde_pair`."""

import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.synthetic import VAW_CZSL, labels_of, vectors_of
from orchestrator.ray_options import NUMERIC_ENVIRONMENT, environment_with
from tasks.embeddings import Embeddings, TextTable
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.settings import Evaluation, Settings

WIDTH = 768
METHODS = ("gls_pair", "ridge_probe", "knn", "fused_pair", "linear_probe")


def compare(methods: Sequence[str]) -> None:
    labels = labels_of(VAW_CZSL)
    pairs = np.arange(labels.shape[0] * labels.shape[1])
    embeddings = Embeddings(labels, vectors_of(labels.shape, labels.pairs, WIDTH), "spherical")
    texts = {"pair": TextTable(pairs, vectors_of(labels.shape, pairs, WIDTH, noise=1.0))}
    settings = Settings(geometry="spherical", weighting="uniform", whitening="none", base_point="weighted")

    def seconds(method: str) -> float:
        began = time.perf_counter()
        evaluate_cell(settings, [Evaluation("czsl", method, "open")], embeddings, texts)
        return time.perf_counter() - began

    print("SYNTHETIC embeddings.")
    baselines = [seconds("gde_pair")]
    for method in methods:
        taken = seconds(method)
        baselines.append(seconds("gde_pair"))  # on both sides of each method, as a machine's speed drifts
        baseline = statistics.fmean(baselines[-2:])
        print(f"{method}: {taken:.0f} s, {taken / baseline:.1f} times gde_pair's {baseline:.0f} s", flush=True)


if __name__ == "__main__":
    # A new process, because the libraries read the variables that orch sets only when they are imported.
    with environment_with(NUMERIC_ENVIRONMENT), ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        process.submit(compare, sys.argv[1:] or METHODS).result()
