"""Factored scoring against the dense way at MIT-States size, and a cell's peak memory at VAW-CZSL size."""

import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch

from benchmarks.dense import dense_seconds
from benchmarks.synthetic import MIT_STATES, VAW_CZSL, Size, labels_of, vectors_of
from tasks.embeddings import Embeddings
from tasks.metrics.bootstrap import once
from tasks.metrics.czsl import CzslMetrics
from tasks.model.estimator import Estimator, observe
from tasks.model.vector_scoring import VectorScoring, evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.settings import Evaluation, Settings

WIDTH = 768
METHODS = ("gde_pair", "gde_prim", "int_prim")


def synthetic_embeddings(size: Size) -> Embeddings:
    labels = labels_of(size)
    return Embeddings(labels, vectors_of(labels.shape, labels.pairs, WIDTH), "euclidean")


@torch.inference_mode()
def scoring_seconds(embeddings: Embeddings, geometry: str) -> dict[str, float]:
    """For each method, the median time from fitted primitives and test points to all open-world metrics."""
    settings = Settings(geometry=geometry, weighting="uniform", base_point="weighted")
    estimator = Estimator(settings, VectorScoring(settings, embeddings, {}))
    seconds, true_pairs, seen = {}, embeddings.labels.pairs_of("test"), embeddings.labels.mask("train")
    for method in METHODS:
        times = []
        for _ in range(4):
            began = time.perf_counter()
            (summary,) = observe("test", estimator.fit([Evaluation("czsl", method, "open")]))
            CzslMetrics(summary, true_pairs, seen)(once(len(true_pairs)))
            times.append(time.perf_counter() - began)
        seconds[method] = statistics.median(times[1:])  # the first includes the fit
    return seconds


def whole_cell(geometry: str) -> tuple[float, float]:
    """The seconds of a whitened VAW-CZSL cell with the three methods, and this process's peak memory in GiB."""
    embeddings, defaults = synthetic_embeddings(VAW_CZSL), GEOMETRIES[geometry]
    settings = Settings(
        geometry=geometry,
        weighting="uniform",
        whitening="paper",
        base_point="weighted",
        shrinkage=0.1,
        strength=defaults.strength,
    )
    began = time.perf_counter()
    evaluate_cell(settings, [Evaluation("czsl", method, "open") for method in METHODS], embeddings, {})
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return time.perf_counter() - began, int(peak) / 2**20


def main() -> None:
    print(f"Synthetic embeddings, {WIDTH} wide, on {torch.get_num_threads()} threads.")
    dense, embeddings = dense_seconds(MIT_STATES, WIDTH), synthetic_embeddings(MIT_STATES)
    print(f"MIT-States size, the dense way: {dense:.1f} s a method")
    for geometry in GEOMETRIES:
        for method, seconds in scoring_seconds(embeddings, geometry).items():
            print(f"  {geometry:<11} {method}  {seconds:.2f} s  {dense / seconds:4.0f} times faster")
    print("VAW-CZSL size, a whitened cell with the three methods, each in a new process:")
    for geometry in GEOMETRIES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak = pool.apply(whole_cell, (geometry,))
        print(f"  {geometry:<11} {seconds:.1f} s, peak {peak:.2f} GiB")


if __name__ == "__main__":
    main()
