"""`orchestrator.evaluate` beside the field's public evaluator, on the same float64 scores: agreement and speed.

That evaluator is `models/common.py` of github.com/ExplainableML/czsl. Give the path of a copy, which is run unchanged.
Without `--scores`, they are planted at MIT-States' size, for which the public evaluator needs about 20 GiB of memory.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.synthetic import MIT_STATES, labels_of
from orchestrator import evaluate
from tasks.datasets.formats import CzslSpec
from tasks.datasets.labels import Labels

NAMES = {"seen": "best_seen", "unseen": "best_unseen", "hm_field": "best_hm", "auc_field": "AUC"}
BATCH = 512


def planted(labels: Labels, file: Path) -> NDArray[np.float64]:
    """The test images' scores of all pairs: noise, and a bonus for each right concept and for seen pairs."""
    random, true, (attrs, objs) = np.random.default_rng(0), labels.pairs_of("test"), labels.shape
    scores = np.lib.format.open_memmap(file, "w+", np.float64, (len(true), attrs * objs))
    for row, (attr, obj) in enumerate(zip(*labels.shape.split(true), strict=True)):
        of_attr, of_obj = (random.normal(size=n) + 3 * (np.arange(n) == own) for n, own in ((attrs, attr), (objs, obj)))
        scores[row] = (of_attr[:, None] + of_obj + labels.mask("train") + random.normal(0, 0.3, labels.shape)).ravel()
    return scores


def public_metrics(evaluator_class: type, labels: Labels, scores: NDArray[np.float64], world: str) -> dict[str, float]:
    """The four metrics, by the calls of that repository's `test.py`. The first is made in batches, to save memory."""
    numbers = np.flatnonzero(labels.candidates(world, "test"))
    pairs = list(map(labels.names_of, numbers))
    listed = {f"{s}_pairs": list(map(labels.names_of, np.flatnonzero(labels.mask(s)))) for s in ("train", "test")}
    places = {"attr2idx": labels.attrs, "obj2idx": labels.objs, "pair2idx": pairs}
    indices: dict[str, Any] = {key: {name: n for n, name in enumerate(names)} for key, names in places.items()}
    dataset = SimpleNamespace(
        pairs=pairs, objs=labels.objs, phase="test", open_world=world == "open", **listed, **indices
    )
    evaluator, true = evaluator_class(dataset, None), labels.pairs_of("test")
    whole = torch.from_numpy(scores if world == "open" else scores[:, numbers])
    attrs, objs = map(torch.from_numpy, labels.shape.split(true))
    batches = []
    for rows in (slice(start, start + BATCH) for start in range(0, len(true), BATCH)):
        batches.append(
            evaluator.score_model(dict(zip(pairs, whole[rows].T, strict=True)), objs[rows], bias=1e3, topk=1)
        )
        del batches[-1]["scores"]
    results = {key: [torch.cat([batch[key][n] for batch in batches]) for n in (0, 1)] for key in batches[0]}
    columns, by_pair = torch.from_numpy(numbers.searchsorted(true)), dict(zip(pairs, whole.T, strict=True))
    found = evaluator.evaluate_predictions(results | {"scores": whole}, attrs, objs, columns, by_pair, topk=1)
    return {ours: 100 * float(found[theirs]) for ours, theirs in NAMES.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("common", type=Path, help="the public evaluator's file")
    parser.add_argument("--dataset", type=Path, help="the folder of a benchmark in the `czsl` format")
    parser.add_argument("--scores", type=Path, help="an .npy file: its test images by all its pairs, both in its order")
    arguments = parser.parse_args()
    vars(np).setdefault("trapz", np.trapezoid)  # NumPy has since renamed it
    evaluator_class = runpy.run_path(str(arguments.common))["Evaluator"]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.scores:
            labels = CzslSpec(format="czsl", path=arguments.dataset).load().labels
            scores = np.load(arguments.scores).astype(np.float64)
        else:
            scores = planted(labels := labels_of(MIT_STATES), Path(folder, "scores.npy"))
        print(f"{scores.shape[0]:,} images by {scores.shape[1]:,} pairs, on {torch.get_num_threads()} threads")
        pairs = np.array(list(map(labels.names_of, range(scores.shape[1]))))
        for world in ("closed", "open"):
            began = time.perf_counter()
            ours = evaluate(
                scores, labels.pairs_of("test"), pairs=pairs, seen=pairs[labels.mask("train").ravel()], world=world
            )
            middle = time.perf_counter()
            theirs = public_metrics(evaluator_class, labels, scores, world)
            seconds = middle - began, time.perf_counter() - middle
            print(
                f"{world}: {seconds[0]:.2f} s against {seconds[1]:.2f} s, {seconds[1] / seconds[0]:.0f} times as fast"
            )
            for name, value in theirs.items():
                print(f"  {name:<10} {ours[name]:8.4f} against {value:8.4f}", flush=True)


if __name__ == "__main__":
    main()
