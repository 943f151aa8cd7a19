"""The labels of a dataset, encoded as integers.

In array shapes, `n` is the number of images, `A` the number of attributes and `O` the number of objects.
"""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tasks.errors import InputError

Numbers = TypeVar("Numbers", bound=Any)  # an integer, or an array, a tensor or a series of integers
Concept = Literal["attr", "obj"]
PromptKind = Literal["pair", "attr", "obj"]
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
NO_SPLIT = -1  # the split index of an image that is in no split
NO_ATTR = ""  # the attribute of a training image that has none. Only `robustness` can use such an image
MAX_PAIRS = 5_000_000
MAX_CONCEPTS = 20_000


class PairGrid(NamedTuple):
    """The numbers of attributes and objects, `(A, O)`. A pair's number is its place in a flattened `(A, O)` array."""

    attrs: int
    objs: int

    def number(self, attr: Numbers, obj: Numbers) -> Numbers:
        return attr * self.objs + obj

    def attr_of(self, pair: Numbers) -> Numbers:
        return pair // self.objs

    def obj_of(self, pair: Numbers) -> Numbers:
        return pair % self.objs

    def split(self, pair: Numbers) -> tuple[Numbers, Numbers]:
        """Return the number of a pair's attribute, and that of its object."""
        return self.attr_of(pair), self.obj_of(pair)


def require_few_pairs(attrs: int, objs: int, where: str = "the labels") -> None:
    """Raise an `InputError` if the numbers of attributes and objects exceed `MAX_PAIRS` or `MAX_CONCEPTS`."""
    if attrs * objs > MAX_PAIRS or attrs + objs > MAX_CONCEPTS:
        raise InputError(
            f"{where}: {attrs:,} attributes and {objs:,} objects make {attrs * objs:,} pairs, and the limits are "
            f"{MAX_PAIRS:,} pairs and {MAX_CONCEPTS:,} concepts. Is a column of names or numbers taken for a label?"
        )


def tidy_label(label: str) -> str:
    """Return a label with single spaces and composed accents. Labels are the same if this differs only in case."""
    return " ".join(unicodedata.normalize("NFC", label).split())


def label_finder(known: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function that gives a name's place in `known`. Case counts only if two labels differ in nothing else."""
    exact = {name: number for number, name in enumerate(known)}
    folded = {tidy_label(name).casefold(): number for name, number in reversed(exact.items())}
    return lambda name: exact.get(name, folded.get(tidy_label(name).casefold()))


@dataclass(frozen=True)
class Labels:
    """Each image's pair and split.

    Attributes:
        attrs: The attributes of all splits, sorted.
        objs: The objects of all splits, sorted.
        pairs: `(n,)` each image's pair number, as its `shape` numbers them.
        splits: `(n,)` each image's split, as an index into `SPLITS`, or `NO_SPLIT`.
        repeats: If the dataset is split several times, the `(n,)` splits of each seed. `splits` is then the first.
        is_drawn: Whether the unseen pairs were drawn at random, so that another seed would hold out others.
        clusters: If some images must stay on one side of any split, an `(n,)` number that such images share.
        groups: If some images are of one patient, product or the like, an `(n,)` number that such images share.
    """

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    pairs: NDArray[np.int64]
    splits: NDArray[np.int8]
    repeats: Mapping[int, NDArray[np.int8]] = field(default_factory=dict)
    is_drawn: bool = False
    clusters: NDArray[np.int64] | None = None
    groups: NDArray[np.int64] | None = None

    @classmethod
    def from_names(
        cls,
        attrs: Sequence[str],
        objs: Sequence[str],
        splits: Sequence[Split | None],
        listed: Iterable[tuple[str, str]] = (),
    ) -> Self:
        """Build labels from the names of each image's attribute, object and split.

        The attributes and objects of the `listed` pairs join the vocabulary even if no image shows them.
        """
        more = list(listed)
        attr_numbers = {name: number for number, name in enumerate(sorted({*attrs, *(attr for attr, _ in more)}))}
        obj_numbers = {name: number for number, name in enumerate(sorted({*objs, *(obj for _, obj in more)}))}
        require_few_pairs(len(attr_numbers), len(obj_numbers))
        grid = PairGrid(len(attr_numbers), len(obj_numbers))
        pairs = (grid.number(attr_numbers[a], obj_numbers[o]) for a, o in zip(attrs, objs, strict=True))
        places = np.array([SPLITS.index(split) if split else NO_SPLIT for split in splits], dtype=np.int8)
        return cls(tuple(attr_numbers), tuple(obj_numbers), np.fromiter(pairs, np.int64), places)

    @property
    def shape(self) -> PairGrid:
        """The number of attributes and the number of objects, `(A, O)`."""
        return PairGrid(len(self.attrs), len(self.objs))

    def select(self, rows: Sequence[int]) -> Self:
        """Return the labels of the images at the given positions. Attributes and objects keep their numbers."""
        repeats = {seed: splits[rows] for seed, splits in self.repeats.items()}
        clusters, groups = (None if numbers is None else numbers[rows] for numbers in (self.clusters, self.groups))
        pairs, splits = self.pairs[rows], self.splits[rows]
        return replace(self, pairs=pairs, splits=splits, repeats=repeats, clusters=clusters, groups=groups)

    def concept_numbers(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the `(n,)` number of each image's attribute, and that of its object."""
        return self.shape.split(self.pairs)

    def names_of(self, pair: int) -> tuple[str, str]:
        """Return the attribute and the object of a pair's number."""
        attr, obj = self.shape.split(pair)
        return self.attrs[attr], self.objs[obj]

    def at_seed(self, seed: int | None) -> Self:
        """Return the labels with the split of one of the seeds in `repeats`, or as they are for None."""
        return self if seed is None else replace(self, splits=self.repeats[seed], repeats={})

    @property
    def lacks_attr(self) -> NDArray[np.bool_]:
        """An `(n,)` mask of the images whose attribute is `NO_ATTR`."""
        return np.array([name == NO_ATTR for name in self.attrs], bool)[self.shape.attr_of(self.pairs)]

    def rows(self, split: Split) -> NDArray[np.intp]:
        """Return the positions of the split's images."""
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def pairs_of(self, split: Split) -> NDArray[np.int64]:
        """Return the pair number of each image in the split."""
        return self.pairs[self.rows(split)]

    def mask(self, split: Split) -> NDArray[np.bool_]:
        """Return an `(A, O)` mask of the pairs that have an image in the split."""
        mask = np.zeros(self.shape, dtype=bool)
        mask.flat[self.pairs_of(split)] = True
        return mask

    def counts(self, split: Split) -> tuple[int, int, int]:
        """Return the numbers of images, seen pairs and unseen pairs in the split."""
        pairs, seen = self.mask(split), self.mask("train")
        return len(self.rows(split)), int((pairs & seen).sum()), int((pairs & ~seen).sum())

    def drawn_pairs(self) -> int:
        """Return how many unseen pairs the test split has if those were drawn at random, and otherwise 0."""
        return self.counts("test")[2] if self.is_drawn else 0

    def candidates(self, world: str, split: Split) -> NDArray[np.bool_]:
        """Return an `(A, O)` mask of the pairs that can be predicted for the split's images.

        The open world has every pair. The closed world has the seen pairs and the pairs of this split.
        """
        return np.ones(self.shape, dtype=bool) if world == "open" else self.mask("train") | self.mask(split)

    def untrained(self) -> tuple[list[str], list[str], int]:
        """Return the attributes and objects with no training image, and the number of test images that show any.

        An image that lacks its attribute may show any of them.
        """
        seen = self.mask("train")
        has_attr, has_obj = seen.any(axis=1) | self.lacks_attr.any(), seen.any(axis=0)
        affected = ~np.outer(has_attr, has_obj).ravel()[self.pairs_of("test")]
        attrs = [self.attrs[a] for a in np.flatnonzero(~has_attr)]
        objs = [self.objs[o] for o in np.flatnonzero(~has_obj)]
        return attrs, objs, int(affected.sum())


def take_repeat(labels: Labels, settings: Mapping[str, Any]) -> Labels:
    """Return the labels with the split that a cell's `split_seed` names."""
    return labels.at_seed(settings["split_seed"])


def draw_few_shots(labels: Labels, settings: Mapping[str, Any]) -> Labels:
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
