"""A dataset's manifest, which is a table with a row for each image, and its labels, encoded as integers.

In array shapes, `n` is the number of images, `A` the number of attributes and `O` the number of objects. Encoders and
Ray's workers import this module, so it does not import Polars.
"""

import posixpath
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tasks.account import Item
from tasks.errors import InputError, first_few

if TYPE_CHECKING:
    import polars as pl

Numbers = TypeVar("Numbers", bound=Any)  # an integer, or an array, a tensor or a series of integers
Concept = Literal["attr", "obj"]
PromptKind = Literal["pair", "attr", "obj"]
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_NAMES: dict[str, str] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NO_SPLIT = -1  # the split index of an image that is in no split
NO_ATTR = ""  # the attribute of a training image that has none. Only `robustness` can use such an image
MAX_PAIRS = 5_000_000
MAX_CONCEPTS = 20_000
# A file name that is not UTF-8 has lone surrogates, which Polars cannot hold. Private characters stand in for them.
STAND_INS = {code: code + 0x100000 for code in range(0xD800, 0xE000)}
_ORIGINALS = {stand_in: code for code, stand_in in STAND_INS.items()}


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


class PackedImages(NamedTuple):
    """Images that lie in a `column` of some `archives`, such as Parquet shards. `read` yields those of one file."""

    archives: Sequence[Path]
    column: str
    read: Callable[[Path, str], Iterable[bytes | None]]

    def unpack(self, folder: Path) -> None:
        """Write each image to `shard/row` under `folder`: the index of its archive, and its row, counted from 1."""
        for shard, path in enumerate(self.archives):
            (folder / str(shard)).mkdir(parents=True, exist_ok=True)
            for row, content in enumerate(self.read(path, self.column), start=1):
                if content:
                    (folder / f"{shard}/{row}").write_bytes(content)


class DrawnImages(NamedTuple):
    """Images that have no files. Given a name, `recipe` returns what determines an image, and `read` its bytes."""

    recipe: Callable[[str], str]
    read: Callable[[str], bytes]


@dataclass(frozen=True, eq=False)
class Manifest:
    """A dataset's images and labels.

    Attributes:
        table: For each image, its name as `image_name` spells it (`image`), its `path` in `source`, the `place` where
            it is listed, such as `line 7`, and its `attr` and `obj`. These may be null: its `split`; its `group`,
            which is its patient, product or the like; `digest`, the hash of its content; and `cluster`, a number
            that it shares with the images that stay on its side of any split.
        source: The folder that the images' paths are relative to, or the object that generates the images.
        origin: The file or folder from which the labels were read, for messages.
        warnings: What the user should know about how the dataset was read.
        listed: Pairs whose attributes and objects belong to the vocabulary even if no image shows them.
        seeds: The seeds of the repeated splits, if there are any. The table has a column `split SEED` for each.
        is_drawn: Whether the unseen pairs were drawn at random.
        benchmark: The name of the published dataset that this one seems to be, if any.
        packed: What holds the images, if they have no files of their own.
        account: What was used and what was left of the files, tables, columns and rows that the user gave.
        split_notes: What the user should know about a split that orch made.
        splitter: The function that made the split, if orch made it.
        trains_on: The name of the other dataset from which the training and validation images come, if there is one.
        accepts_leaks: Whether test images that are also trained on get a warning in place of an error.
    """

    table: "pl.DataFrame"
    source: Path | DrawnImages
    origin: str
    warnings: Sequence[str] = ()
    listed: Collection[tuple[str, str]] = ()
    seeds: Sequence[int] = ()
    is_drawn: bool = False
    benchmark: str | None = None
    packed: PackedImages | None = None
    account: Sequence[Item] = ()
    split_notes: Sequence[str] = ()
    splitter: Callable[["Manifest"], "Manifest"] | None = None
    trains_on: str | None = None
    accepts_leaks: bool = False

    @cached_property
    def labels(self) -> Labels:
        """Each image's pair and split, as the numbers that methods compute with."""
        table, names, numbers = self.table, [], []
        for side, column in enumerate(table.select("attr", "obj")):
            names.append(tuple(sorted({*texts_of(column.unique()), *(pair[side] for pair in self.listed)})))
            numbers.append(_numbered(column, [name.translate(STAND_INS) for name in names[-1]]))
        require_few_pairs(len(names[0]), len(names[1]), self.origin)
        pairs = PairGrid(*map(len, names)).number(numbers[0], numbers[1])
        repeats = {seed: _numbered(table[f"split {seed}"], SPLITS).astype(np.int8) for seed in self.seeds}
        clusters = None if table["cluster"].has_nulls() else table["cluster"].to_numpy(writable=True)
        groups = first_rows(table["group"]) if table["group"].drop_nulls().is_duplicated().any() else None
        splits = _numbered(table["split"], SPLITS).astype(np.int8)
        return Labels(names[0], names[1], pairs, splits, repeats, self.is_drawn, clusters, groups)

    @cached_property
    def images(self) -> list[str]:
        """Each image's name."""
        return texts_of(self.table["image"])

    @cached_property
    def files(self) -> list[str]:
        """The path or name under which `source` has each image."""
        return texts_of(self.table["path"])

    @property
    def made_split(self) -> bool:
        """Whether orch made the split."""
        return self.splitter is not None

    def select(self, rows: Sequence[int]) -> Self:
        """Return a manifest of only the images at the given positions, with the same vocabulary."""
        listed = {*self.listed, *map(self.labels.names_of, np.unique(self.labels.pairs))}
        return replace(self, table=self.table[list(rows), :], listed=listed)

    def at_seed(self, seed: int) -> Self:
        """Return the manifest with only one of its repeated splits."""
        return replace(self, table=self.table.with_columns(split=f"split {seed}"), seeds=())

    def without(self, bad: Collection[str]) -> "Manifest":
        """Return the manifest without the named images.

        If orch made the split, it is made again: as if those images had never been listed, and with files that have
        the same `digest` on one side.
        """
        kept = self.select([row for row, image in enumerate(self.images) if image not in bad]) if bad else self
        if not self.splitter or not kept.images or not (bad or kept.table["digest"].drop_nulls().is_duplicated().any()):
            return kept
        return self.splitter(replace(kept, listed=()) if bad else kept)

    def require_attrs(self, needed_by: str, advice: str = "") -> None:
        """Raise an `InputError` if a training image has no attribute. `needed_by` names what cannot do without."""
        if lacking := [f"{place}: no attr" for place in self.table["place"].filter(self.labels.lacks_attr)]:
            raise InputError(
                f"{self.origin}: {needed_by} needs the attribute of every training image. {advice}Fill these in, or "
                f"leave them out, as a table's `skip_unlabelled: true` does:{first_few(lacking)}"
            )


def first_rows(column: "pl.Series") -> NDArray[np.int64]:
    """Return for each row the first row that has the same value. A null is like no other value."""
    _, firsts, members = np.unique(column.rank("dense").fill_null(0).to_numpy(), return_index=True, return_inverse=True)
    return np.where(column.is_null().to_numpy(), np.arange(len(column)), firsts[members])


def _numbered(column: "pl.Series", names: Sequence[str]) -> NDArray[np.int64]:
    """Return the index of each of a column's values among the `names`, or `NO_SPLIT` for a null."""
    return column.replace_strict(names, range(len(names)), default=NO_SPLIT).to_numpy().astype(np.int64)


def texts_of(column: "pl.Series") -> list[str]:
    """Return a column's values, with the characters for which it has `STAND_INS`."""
    has_stand_ins = column.str.contains("[\U0010d800-\U0010dfff]").any()
    return [text.translate(_ORIGINALS) for text in column] if has_stand_ins else column.to_list()


def image_name(text: str) -> str:
    r"""Normalise an image's path, so that spellings such as `./a/b.jpg` and `a\b.jpg` give the same name."""
    return posixpath.normpath(text.strip().replace("\\", "/"))
