"""Leaving out a dataset's rare pairs, and the surplus images of its common ones."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tasks.account import unused_rows
from tasks.datasets.holdout import seeded_fraction
from tasks.datasets.manifest import Manifest
from tasks.errors import InputError


def thin(manifest: Manifest, least: int | None, most: int | None) -> Manifest:
    """Drop the pairs that have fewer than `least` images, and keep at most `most` images of each other pair.

    Which images are kept depends only on their names, so every repeat of a split uses the same ones. A pair's images
    are taken from its splits in proportion, after one from each.

    Raises:
        InputError: If no pair has `least` images.
    """
    labels, members = manifest.labels, defaultdict[int, list[int]](list)
    for row in sorted(range(len(labels.pairs)), key=lambda row: seeded_fraction(0, "kept", manifest.images[row])):
        members[labels.pairs[row]].append(row)
    kept = []
    for rows in (np.array(rows) for rows in members.values() if len(rows) >= (least or 0)):
        splits, turns = labels.splits[rows], np.zeros(len(rows))
        for split in np.unique(splits):
            turns[splits == split] = np.linspace(0, 1, (splits == split).sum(), endpoint=False)
        kept += rows[np.lexsort((splits, turns))][:most].tolist()
    if not kept:
        raise InputError(
            f"{manifest.origin}: `min_per_pair` is {least:,}, and the commonest pair has "
            f"{max(map(len, members.values())):,} images. Lower it."
        )
    thinned = manifest.select(sorted(kept))
    left = unused_rows(len(labels.pairs) - len(kept), "`min_per_pair` or `max_per_pair` leaves them out")
    return replace(thinned, labels=thinned.labels.compacted(), account=[*manifest.account, *left])
