"""Check a GPU's cells and pooled scores against the CPU's, and measure their speed. The data are synthetic.

It needs only torch, NumPy and geoopt. The exit status is 1 if a result differs from the CPU's.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.synthetic import VAW_CZSL, Size, labels_of, vectors_of
from tasks.embeddings import Embeddings, TextTable
from tasks.hardware.cards import find_cards, usable_cores
from tasks.hardware.devices import gpu_problem
from tasks.model.patch_scoring import pooled_scores
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.settings import Evaluation, Settings

CPU, GPU = torch.device("cpu"), torch.device("cuda")
METRIC_TOLERANCE = 0.1  # in points: float32 sums in another order can turn a near tie


class Scale(NamedTuple):
    """The counts of the cells' `dataset`, the `width` of its embeddings, and the `seconds` that a rate is taken in."""

    dataset: Size
    width: int
    seconds: float


FULL, MINIATURE = Scale(VAW_CZSL, 768, 4.0), Scale(Size(5, 6, 15, (4, 4), (90, 30, 30)), 16, 0)


def timed(work: Callable[[], object]) -> tuple[object, float]:
    torch.cuda.synchronize()
    began, result = time.perf_counter(), work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - began


def rate(work: Callable[[], Sequence[object]], scale: Scale) -> float:
    """Return the rows that `work` makes in a second, after one run that is not counted."""
    work()
    rows, seconds = 0, 0.0
    while not rows or seconds < scale.seconds:
        result, took = timed(work)
        rows, seconds = rows + len(result), seconds + took
    return rows / seconds


def verdict(agrees: bool, what: str) -> bool:
    print(f"  {'agrees' if agrees else 'DIFFERS'}: {what}")
    return agrees


def measure_cells(scale: Scale) -> bool:
    labels, agreed = labels_of(scale.dataset), []
    embeddings = Embeddings(labels, vectors_of(labels.shape, labels.pairs, scale.width), "euclidean")
    pairs = np.arange(labels.shape[0] * labels.shape[1])
    texts = {"pair": TextTable(pairs, vectors_of(labels.shape, pairs, scale.width, noise=1.0))}
    cells = {"zs_pair": (Settings(geometry="euclidean"), ["zs_pair"])}
    for name, entry in GEOMETRIES.items():
        settings = Settings(
            geometry=name,
            weighting="uniform",
            whitening="paper",
            base_point="weighted",
            shrinkage=0.1,
            strength=entry.strength,
        )
        cells[f"{name}, whitened, three methods"] = settings, ["gde_pair", "gde_prim", "int_prim"]
    cells["gls_pair"] = (
        Settings(geometry="spherical", weighting="uniform", whitening="none", base_point="weighted", gls_shrinkage=0.3),
        ["gls_pair"],
    )
    print("Open-world cells of {} x {} pairs:".format(*labels.shape))
    for name, (settings, methods) in cells.items():
        run = partial(
            evaluate_cell, settings, [Evaluation("czsl", each, "open") for each in methods], embeddings, texts
        )
        torch.cuda.reset_peak_memory_stats()
        (exact, cpu), (found, gpu) = timed(run), timed(partial(run, device="cuda"))
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"  {name}: CPU {cpu:.1f} s, GPU {gpu:.1f} s, {cpu / gpu:.1f} times faster, in {peak:.1f} GiB")
        apart = max(
            abs(value - ours.metrics[metric])
            for ours, theirs in zip(found, exact, strict=True)
            for metric, value in theirs.metrics.items()
        )
        agreed.append(verdict(apart <= METRIC_TOLERANCE, f"its metrics are within {apart:.3f} of the CPU's"))
    return all(agreed)


@torch.inference_mode()
def measure_pooling(scale: Scale) -> bool:
    torch.manual_seed(0)
    patches = torch.randn(4, 256, 1024)
    queries = normalize(torch.randn(scale.dataset.attrs * scale.dataset.objs, 1024))

    def scores(device: torch.device) -> Callable[[], Tensor]:
        return partial(pooled_scores, patches.to(device), queries.to(device))

    print(f"Talk2DINO's pooled scores of {len(queries):,} pairs:")
    exact, seconds = timed(scores(CPU))
    cpu, gpu = len(patches) / seconds, rate(scores(GPU), scale)
    print(f"  CPU {cpu:.1f} images/s, GPU {gpu:.1f}, {gpu / cpu:.0f} times faster")
    return verdict(torch.allclose(scores(GPU)().cpu(), exact, atol=1e-4), "the scores, with the CPU's")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--miniature", action="store_true", help="only try each step, at a size that takes seconds")
    scale, began = MINIATURE if parser.parse_args(arguments).miniature else FULL, time.monotonic()
    if not find_cards() and not torch.cuda.is_available():
        print("There is no GPU, so its cells are not measured.")
        return 0
    if problem := gpu_problem():
        print(f"This needs a GPU that torch can use: {problem}", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}. All input is SYNTHETIC.")
    agreed = [measure_cells(scale), measure_pooling(scale)]
    print(f"It took {time.monotonic() - began:.0f} s.")
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
