"""A cell of VAW-CZSL's size with each fitted method, whose settings are chosen on `val`, beside one with `gde_pair`."""

import sys
import time

import numpy as np

from benchmarks.synthetic import VAW_CZSL, labels_of, vectors_of
from tasks.embeddings import Embeddings, TextTable
from tasks.memory import reuse_freed_memory
from tasks.model.evaluate import evaluate_cell
from tasks.study.settings import Evaluation, Settings

WIDTH = 768
METHODS = ("gls_pair", "ridge_probe", "knn", "fused_pair", "linear_probe")


def main() -> None:
    reuse_freed_memory()
    labels = labels_of(VAW_CZSL)
    pairs = np.arange(labels.shape[0] * labels.shape[1])
    embeddings = Embeddings(labels, vectors_of(labels.shape, labels.pairs, WIDTH), "spherical")
    texts = {"pair": TextTable(pairs, vectors_of(labels.shape, pairs, WIDTH, noise=1.0))}
    settings = Settings(geometry="spherical", weighting="uniform", whitening="none", base_point="weighted")
    print("SYNTHETIC embeddings.")
    times: dict[str, float] = {}
    for method in ("gde_pair", *(sys.argv[1:] or METHODS)):
        began = time.perf_counter()
        evaluate_cell(settings, [Evaluation("czsl", method, "open")], embeddings, texts)
        times[method] = time.perf_counter() - began
        print(f"{method}: {times[method]:.0f} s, {times[method] / times['gde_pair']:.1f} times gde_pair", flush=True)


if __name__ == "__main__":
    main()
