"""Validation from within the training images, for a cell whose `val` split cannot choose its settings.

A fold is the cell's labels with some training images moved to `val`: all those of some pairs, which then stand for the
unseen pairs, and a share of the others. Settings, the bias and the calibration are chosen over several folds, and the
method is then fitted on all the training images.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tasks.datasets.holdout import Holdout, find_clusters
from tasks.datasets.labels import NO_SPLIT, SPLITS, Labels
from tasks.study.settings import Evaluation, Settings, is_zero_shot

_SHARE = 0.2  # of the pairs, and of each other pair's images, that a fold holds out
_MOST_FOLDS = 5
_MOST_IMAGES = 50_000  # in all folds together; a large dataset needs fewer folds, and has room for fewer


def needs_folds(labels: Labels, settings: Settings, evaluation: Evaluation) -> bool:
    """Return whether an evaluation is fitted on training images, and has no `val` split that can choose."""
    return not (evaluation.task_entry.can_choose(labels) or is_zero_shot(settings) or settings["source"])


def has_unseen_candidates(labels: Labels, evaluation: Evaluation) -> bool:
    """Return whether unseen pairs compete in an evaluation, so that its folds have to hold out pairs."""
    return bool(evaluation.world and (labels.candidates(evaluation.world, "test") & ~labels.mask("train")).any())


def can_validate(labels: Labels, settings: Settings, evaluation: Evaluation) -> bool:
    """Return whether an evaluation has any images on which to choose a setting."""
    if needs_folds(labels, settings, evaluation):
        return any(draw_folds(labels, with_pairs=has_unseen_candidates(labels, evaluation)))
    return evaluation.task_entry.can_choose(labels)


def draw_folds(labels: Labels, *, with_pairs: bool) -> Iterator[Labels]:
    """Yield the folds of the training images, each with its own seed. There are none if no image can be spared.

    Every attribute and object keeps a training image, and the images of one of the `Labels.clusters` stay together.
    """
    rows, counts = labels.rows("train"), Counter[int]()
    numbers = labels.pairs[rows].tolist()
    pairs = [(str(attr), str(obj)) for attr, obj in map(labels.names_of, numbers)]
    names = []
    for number, pair in zip(numbers, pairs, strict=True):
        counts[number] += 1
        names.append(f"{pair} {counts[number]}")
    clusters = find_clusters(names, pairs, () if labels.clusters is None else labels.clusters[rows].tolist())
    for seed in range(np.clip(_MOST_IMAGES // len(rows), 1, _MOST_FOLDS)):
        holdout, splits = Holdout(seed, val_share=0, test_share=_SHARE), np.full_like(labels.splits, NO_SPLIT)
        sides = holdout.assign(pairs, clusters, holdout.choose_unseen(set(pairs), _SHARE if with_pairs else 0))
        splits[rows] = np.where(sides == SPLITS.index("test"), SPLITS.index("val"), sides)
        if len((fold := replace(labels, splits=splits, repeats={})).rows("val")):
            yield fold
