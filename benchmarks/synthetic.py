"""Seeded synthetic labels and embeddings with the sizes of real datasets. Their accuracies mean nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import SPLITS, Labels
from tasks.datasets.published import BENCHMARKS

if TYPE_CHECKING:  # the GPU's benchmark runs without pydantic
    from tasks.datasets.prompts import Prompts


@dataclass(frozen=True)
class Size:
    """The counts of a dataset; `pairs` and `images` are by split, and `unseen` counts those of val and test."""

    attrs: int
    objs: int
    seen: int
    unseen: tuple[int, int]
    images: tuple[int, int, int]


def _size(name: str) -> Size:
    known = BENCHMARKS[name]
    images, seen, unseen = zip(*known.counts.values(), strict=True)
    return Size(*known.shape, seen[0], unseen[1:], images)


SIZES = {name: _size(name) for name in BENCHMARKS}
MIT_STATES, VAW_CZSL = SIZES["mit-states"], SIZES["vaw-czsl"]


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


def write_table(path: Path, labels: Labels) -> list[str]:
    """Write labels in the `table` format, and return the images' names."""
    names, (attrs, objs) = (
        [f"{row // 1000}/{row}.jpg" for row in range(len(labels.pairs))],
        np.divmod(labels.pairs, labels.shape[1]),
    )
    rows = zip(names, attrs, objs, labels.splits, strict=True)
    lines = [f"{name},{labels.attrs[attr]},{labels.objs[obj]},{SPLITS[split]}" for name, attr, obj, split in rows]
    path.write_text("\n".join(["image,attr,obj,split", *lines]))
    return names


def write_stored(path: Path, names: list[str], labels: Labels, width: int, prompts: "Prompts | None" = None) -> None:
    """Write a `precomputed` file; with `prompts`, also those of every pair and concept."""
    arrays = {"images": np.array(names), "image_embeddings": vectors_of(labels.shape, labels.pairs, width)}
    if prompts:
        attrs, objs = map(np.arange, labels.shape)
        numbers = {"pair": np.arange(len(attrs) * len(objs)), "attr": attrs, "obj": objs}
        arrays["texts"] = np.array(
            [text for kind, needed in numbers.items() for text in prompts.fill(kind, labels, needed.tolist())]
        )
        pairs = np.concatenate([numbers["pair"], attrs * len(objs), objs])
        arrays["text_embeddings"] = vectors_of(labels.shape, pairs, width, noise=1.0)
    np.savez(path, **arrays)
