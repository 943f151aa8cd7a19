"""Few-shot learning: fitting on only a few training images of each pair."""

from dataclasses import replace

import numpy as np

from tasks.datasets.labels import NO_SPLIT, Labels
from tasks.study.axis import Values


def draw_few_shots(labels: Labels, settings: Values) -> Labels:
    """Return labels that keep at most `shots` training images of each pair, drawn at random with `seed`.

    With the same seed, a larger draw contains every smaller one. No validation image is kept, as choosing settings on
    them would take more labels than `shots` says.
    """
    rows = np.random.RandomState(settings["seed"] or 0).permutation(labels.rows("train"))
    rows = rows[labels.pairs[rows].argsort(kind="stable")]
    ranks = np.arange(len(rows)) - labels.pairs[rows].searchsorted(labels.pairs[rows])
    splits = labels.splits.copy()
    splits[rows[ranks >= settings["shots"]]] = NO_SPLIT
    splits[labels.rows("val")] = NO_SPLIT
    return replace(labels, splits=splits)
