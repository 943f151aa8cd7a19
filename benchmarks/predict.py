"""`orch predict` on 10,000 and on 100,000 stored vectors, in every format; and the classifier with very many pairs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.synthetic import MIT_STATES, Size, labels_of, vectors_of
from tasks.classifier import PrimitiveClassifier

WIDTH, COUNTS = 768, (10_000, 100_000)
LARGEST = Size(2000, 2400, 6000, (300, 300), (12_000, 300, 300))  # near the limit of 5 million pairs


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fitted(size: Size, width: int) -> tuple[PrimitiveClassifier, np.ndarray]:
    """Return a `gls_pair` that is fitted and calibrated on synthetic vectors, and the vectors of test images."""
    labels = labels_of(size)
    vectors, names = vectors_of(labels.shape, labels.pairs, width), np.array(list(map(labels.names_of, labels.pairs)))
    train, val, test = map(labels.rows, ("train", "val", "test"))
    return PrimitiveClassifier().fit(vectors[train], names[train], X_val=vectors[val], y_val=names[val]), vectors[test]


def time_command(folder: Path) -> None:
    classifier, vectors = fitted(MIT_STATES, WIDTH)
    classifier.save(folder / "model.safetensors")
    for count in COUNTS:
        names = np.array([f"{row}.jpg" for row in range(count)])
        np.savez(folder / f"{count}.npz", images=names, image_embeddings=np.resize(vectors, (count, WIDTH)))
    for form in ("table", "csv", "jsonl"):
        command = [Path(sys.executable).with_name("orch"), "predict", "model.safetensors", "--format", form]
        run = partial(subprocess.run, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        few, many = (seconds(partial(run, [*command, f"{count}.npz", "--cache", "cache"])) for count in COUNTS)
        print(f"{form}: {few:.1f} s and {many:.1f} s, {many / few:.1f} times as long", flush=True)


def time_classifier() -> None:
    began, (classifier, vectors) = time.perf_counter(), fitted(LARGEST, 128)
    print(f"{len(classifier.classes_):,} pairs, {LARGEST.images[1]} validation images")
    print(f"  fit: {time.perf_counter() - began:.0f} s")
    for method in (classifier.predict, classifier.predict_obj_proba):
        print(f"  {method.__name__} of 100 vectors: {seconds(partial(method, vectors[:100])):.1f} s")


if __name__ == "__main__":
    print("SYNTHETIC embeddings.")
    with tempfile.TemporaryDirectory() as scratch:
        time_command(Path(scratch))
    time_classifier()
