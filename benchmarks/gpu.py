"""Check a GPU's results against the CPU's, and measure its speed, in under ten minutes.

It needs torch, torchvision, NumPy, PIL and geoopt, and neither Ray nor any weights: the models are random and the data
synthetic. The exit status is 1 if a result differs from the CPU's.
"""

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.images import forward_alone, loader_loop, through_embedder
from benchmarks.photos import write_photos
from benchmarks.synthetic import VAW_CZSL, Size, labels_of, vectors_of
from benchmarks.vit import SIZES, TextTower, ViT
from tasks.embeddings import Embeddings, TextTable
from tasks.encoders.interface import DECODERS, PRECISIONS, Mode
from tasks.encoders.models.base import Encoder
from tasks.encoders.running.choice import same_vectors
from tasks.encoders.running.embedder import Embedder
from tasks.hardware.cores import usable_cores
from tasks.hardware.devices import gpu_problem
from tasks.images.preprocess import Preprocess
from tasks.memory import reuse_freed_memory
from tasks.model.evaluate import evaluate_cell
from tasks.scoring.pooled import pooled_scores
from tasks.study.geometries import GEOMETRIES
from tasks.study.settings import Evaluation, Settings

CPU, GPU = torch.device("cpu"), torch.device("cuda")
MODES = [Mode(*each) for each in product(PRECISIONS, DECODERS)]
METRIC_TOLERANCE = 0.1  # in points: float32 sums in another order can turn a near tie


@dataclass(frozen=True)
class Scale:
    """How large each measurement is.

    Attributes:
        towers: The width, depth, heads and patch size of each image tower.
        text_tower: The width, depth and heads of the text tower.
        dataset: The counts of the cells' dataset.
        width: That of its embeddings.
        images: How many files are embedded at a time.
        seconds: For how long a rate is measured.
        compiles: Whether the compiled tower is measured.
    """

    towers: dict[str, tuple[int, int, int, int]]
    text_tower: tuple[int, int, int]
    dataset: Size
    width: int
    images: int
    seconds: float
    compiles: bool


FULL = Scale(SIZES, (512, 12, 8), VAW_CZSL, 768, 2048, 4.0, compiles=True)
MINIATURE = Scale({"a tiny ViT": (16, 1, 2, 56)}, (16, 1, 2), Size(5, 6, 15, (4, 4), (90, 30, 30)), 16, 4, 0, False)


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


def measure_images(name: str, scale: Scale, paths: Sequence[Path]) -> bool:
    torch.manual_seed(0)
    tower, samples = ViT(*scale.towers[name]), [path.read_bytes() for path in paths[:64]]
    exact = Embedder(Encoder(tower, Preprocess()), CPU, usable_cores()).images(samples[:16], Mode())
    embedder = Embedder(Encoder(copy.deepcopy(tower).to(GPU), Preprocess()), GPU, usable_cores())
    print(f"{name}, from JPEG files of about 520 x 390:")

    def check(mode: Mode) -> bool:
        return verdict(same_vectors(embedder.images(samples[:16], mode), exact), f"{' and '.join(mode)}, with the CPU")

    agreed, working = [check(Mode()), check(Mode("float32", "uint8"))], embedder.time_modes(MODES, samples)
    for mode, seconds in working.items():
        found = embedder.images(samples[:16], mode, exactly=True).vectors
        cosine = float((normalize(torch.tensor(found)) * normalize(torch.tensor(exact.vectors))).sum(dim=1).min())
        print(f"  {' and '.join(mode):<20} {1000 * seconds:6.2f} ms an image, least cosine to the CPU's {cosine:.5f}")
    mode, seconds = timed(partial(embedder.choose_mode, MODES, samples))
    print(f"  orch chose {' and '.join(mode)} in {seconds:.1f} s")
    agreed.append(check(mode))

    dtype = getattr(torch, mode.precision)
    ways = {
        "the paper's loop": partial(loader_loop, embedder.encoder.tower, GPU, 0, paths[:128]),
        "the usual harness": partial(loader_loop, embedder.encoder.tower, GPU, 4, paths[:1024]),
        "forward pass alone": partial(forward_alone, embedder.encoder.tower_in(dtype), GPU, dtype, paths),
    }
    for decoder in DECODERS:
        if (own_mode := mode._replace(decoder=decoder)) in working:
            ways[f"orch with {decoder}"] = partial(through_embedder, embedder, own_mode, 0, paths)
        else:
            print(f"  {decoder} does not work here")
    rates = {way: rate(run, scale) for way, run in ways.items()}
    if scale.compiles:
        compiled = partial(through_embedder, embedder, mode, 10**9, paths)
        print(f"  compiling, with the first {len(paths):,} images, took {timed(compiled)[1]:.0f} s")
        if embedder.is_compiled(mode):
            rates["orch, compiled"] = rate(compiled, scale)
        else:
            print("  the tower could not be compiled")
    baseline = rates["the paper's loop"]
    for way, measured in rates.items():
        print(f"  {way:<20} {measured:8,.0f} images/s, {measured / baseline:6.1f} times the paper's loop")
    return all(agreed)


@torch.inference_mode()
def measure_prompts(scale: Scale) -> bool:
    torch.manual_seed(0)
    tower, size = TextTower(*scale.text_tower), scale.dataset
    prompts = sorted(f"1 2 3 4 5 {10 + attr} {10 + obj} 6" for attr in range(size.attrs) for obj in range(size.objs))[
        :8192
    ]
    exact = tower.shared_prefixes()(prompts[:256])
    shared = tower.to(GPU).shared_prefixes()
    print("Pair prompts of 8 tokens, through a causal text tower:")
    padded, ours = rate(partial(tower, prompts[:256]), scale), rate(partial(shared, prompts), scale)
    print(f"  padded {padded:,.0f}/s, with shared prefixes {ours:,.0f}/s, {ours / padded:.1f} times faster")
    return verdict(torch.allclose(shared(prompts[:256]).cpu(), exact, atol=1e-3), "the features, with the CPU's")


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
    if problem := gpu_problem():
        print(f"This needs a GPU that torch can use: {problem}", file=sys.stderr)
        return 2
    reuse_freed_memory()  # as a worker does
    print(f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}. All input is SYNTHETIC.")
    agreed = [measure_cells(scale), measure_pooling(scale), measure_prompts(scale)]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), scale.images)
        agreed += [measure_images(name, scale, paths) for name in scale.towers]
    print(f"It took {time.monotonic() - began:.0f} s.")
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
