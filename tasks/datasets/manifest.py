"""The manifest of a dataset: one table with a row for each image, and what is known about the whole.

Encoders and Ray's workers import this module, so it does not import Polars.
"""

import posixpath
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tasks.account import Item
from tasks.datasets.labels import NO_SPLIT, SPLITS, Labels, PairGrid, require_few_pairs
from tasks.errors import InputError, first_few

if TYPE_CHECKING:
    import polars as pl

# A file name that is not UTF-8 has lone surrogates, which Polars cannot hold. Private characters stand in for them.
STAND_INS = {code: code + 0x100000 for code in range(0xD800, 0xE000)}
_ORIGINALS = {stand_in: code for code, stand_in in STAND_INS.items()}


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
