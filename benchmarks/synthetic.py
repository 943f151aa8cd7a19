"""Seeded synthetic labels and embeddings with the sizes of real datasets. Their accuracies mean nothing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels


@dataclass(frozen=True)
class Size:
    """The counts of a dataset; `pairs` and `images` are by split, and `unseen` counts those of val and test."""

    attrs: int
    objs: int
    seen: int
    unseen: tuple[int, int]
    images: tuple[int, int, int]


MIT_STATES = Size(115, 245, 1_262, (300, 400), (30_338, 10_420, 12_995))
VAW_CZSL = Size(440, 541, 11_175, (2_322, 2_470), (72_203, 9_524, 10_856))


def labels_of(size: Size, seed: int = 0) -> Labels:
    """Labels in which every concept is trained, and a third of the held-out images have seen pairs."""
    random = np.random.default_rng(seed)
    steps = np.arange(max(size.attrs, size.objs))
    covering = steps % size.attrs * size.objs + steps % size.objs
    others = random.permutation(np.setdiff1d(np.arange(size.attrs * size.objs), covering))
    seen, *unseen, _ = np.split(np.append(covering, others), np.cumsum([size.seen, *size.unseen]))
    splits = [np.resize(seen, size.images[0])]
    for pairs, count in zip(unseen, size.images[1:], strict=True):
        known = count // 3 if len(pairs) else count
        splits.append(np.append(random.choice(seen, known), np.resize(pairs, count - known)))
    attrs, objs = (
        tuple(f"{kind}{n:03}" for n in range(count)) for kind, count in (("a", size.attrs), ("o", size.objs))
    )
    return Labels(attrs, objs, np.concatenate(splits), np.repeat(np.arange(3, dtype=np.int8), size.images))


def vectors_of(
    shape: tuple[int, int], pairs: NDArray[np.int64], width: int, *, noise: float = 4.0
) -> NDArray[np.float32]:
    """Vectors of about length 1: a shared offset, an attribute's and an object's direction, and noise."""
    random = np.random.default_rng(width)
    offset, attrs, objs = (random.standard_normal((count, width), dtype=np.float32) for count in (1, *shape))
    vectors = random.standard_normal((len(pairs), width), dtype=np.float32)
    for start in range(0, len(pairs), 4096):
        block, numbers = vectors[start : start + 4096], pairs[start : start + 4096]
        block *= noise
        block += 3 * offset + 0.4 * attrs[numbers // shape[1]] + 0.7 * objs[numbers % shape[1]]
    vectors /= 5 * width**0.5
    return vectors
