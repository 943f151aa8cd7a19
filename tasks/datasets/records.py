"""Validating a dataset's records and building its manifest, whichever format the records came from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tasks.datasets.labels import SPLITS, Labels, Split, require_few_pairs, tidy_label
from tasks.datasets.manifest import Manifest, image_name
from tasks.errors import InputError, counted, first_few, suggest

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
# The group-robustness benchmarks write their splits as these numbers.
SPLIT_CODES: dict[str, Split] = {"0": "train", "1": "val", "2": "test", **SPLIT_NAMES}


class Record(NamedTuple):
    """One image as a label file lists it. `place` is the record's location in the file, such as `line 7`."""

    place: str
    image: str
    attr: str
    obj: str
    split: str | None = None


@dataclass(frozen=True)
class Places:
    """The location of each of many records, such as `train.csv, line 7`. The words are made only for a message.

    Attributes:
        starts: How the locations in each file start, such as `train.csv, line`.
        files: `(n,)` each record's file, as an index into `starts`.
        numbers: `(n,)` the number of each record's line or row.
    """

    starts: Sequence[str]
    files: NDArray[np.int32]
    numbers: NDArray[np.int64]

    @classmethod
    def of(cls, files: Sequence[tuple[str, ArrayLike]]) -> Self:
        """Build the places from each file's start and numbers."""
        numbers = [np.asarray(of_file, np.int64) for _, of_file in files]
        indices = np.arange(len(files), dtype=np.int32).repeat(list(map(len, numbers)))
        return cls([start for start, _ in files], indices, np.concatenate(numbers))

    def __getitem__(self, row: int) -> str:
        return f"{self.starts[self.files[row]]} {self.numbers[row]}"


@dataclass(frozen=True)
class Records:
    """A dataset's records, with a list for each field, as one object for each record would take far more memory.

    `splits` is None if the files give no split, and `groups` if they name no patient, product, video or the like.
    """

    places: Places | list[str]
    images: list[str]
    attrs: list[str]
    objs: list[str]
    splits: list[str] | None = None
    groups: list[str] | None = None

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        """Gather single records."""
        places, images, attrs, objs, splits = ([record[field] for record in records] for field in range(5))
        return cls(places, images, attrs, objs, splits if any(splits) else None)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.images)

    def is_for_training(self, row: int) -> bool:
        """Return whether the files put a record in the training split."""
        return self.splits is not None and SPLIT_NAMES.get(self.splits[row].lower()) == "train"

    def where(self, mask: NDArray[np.bool_]) -> "Records":
        """Return the records that an `(n,)` mask marks."""
        if mask.all():
            return self
        places = self.places
        assert isinstance(places, Places)

        def kept(cells: list[str]) -> list[str]:
            return list(compress(cells, mask))

        splits, groups = (None if cells is None else kept(cells) for cells in (self.splits, self.groups))
        places = Places(places.starts, places.files[mask], places.numbers[mask])
        return Records(places, kept(self.images), kept(self.attrs), kept(self.objs), splits, groups)


def _empty_cells(records: Records) -> Iterator[str]:
    columns = {"image": records.images, "attr": records.attrs, "obj": records.objs}
    for name, cells in (columns | {"split": records.splits or [], "group": records.groups or []}).items():
        for row in (row for row, cell in enumerate(cells) if not cell):
            if name != "attr" or not records.is_for_training(row):
                yield f"{records.places[row]}: no {name}"


def _group_name(group: str) -> str:
    """Return one spelling of a group's name, so that `P1` and `p1`, or `007` and `7.0`, stay on one side together."""
    name = tidy_label(group).lower().removesuffix(".0")
    return name.lstrip("0") or "0" if name.isdecimal() else name


def build_manifest(
    file: Path,
    records: Records,
    folder: Path,
    warnings: Sequence[str] = (),
    listed: Iterable[tuple[str, str]] = (),
) -> Manifest:
    """Validate the records that were read from `file`, and return their manifest.

    Image paths are relative to `folder`. The attributes and objects of the `listed` pairs join the vocabulary even if
    no image shows them.

    Raises:
        InputError: On an empty value other than a training image's attribute, an unknown split, or an image in two
            splits.
    """
    if not records:
        raise InputError(f"{file}: no training images (no rows). Add a row for each image.")
    if empty := list(_empty_cells(records)):
        raise InputError(f"{file}: every row needs a value in each column. Fill in or delete:{first_few(empty)}")
    notes = list(warnings)
    attrs, objs = (_spellings(file, labels, notes) for labels in (records.attrs, records.objs))
    require_few_pairs(len(set(attrs.values())), len(set(objs.values())), str(file))
    images = [image if (name := image_name(image)) == image else name for image in records.images]
    splits = _splits(file, records)
    notes += _check_repeats(file, records, images, splits)
    labels = Labels.from_names([attrs[a] for a in records.attrs], [objs[o] for o in records.objs], splits, listed)
    groups = None if records.groups is None else list(map(cache(_group_name), records.groups))
    lacking = [f"{records.places[row]}: no attr" for row in np.flatnonzero(labels.lacks_attr).tolist()]
    return Manifest(images, labels, folder, notes, origin=str(file), groups=groups, lacking_attr=lacking)


def _splits(file: Path, records: Records) -> Sequence[Split | None]:
    if records.splits is None:
        return [None] * len(records)
    for cell in dict.fromkeys(records.splits):
        if cell.lower() not in SPLIT_NAMES:
            place = records.places[records.splits.index(cell)]
            raise InputError(f"{file}, {place}: unknown split {cell!r}. {suggest(cell, SPLITS)}")
    return [SPLIT_NAMES[cell.lower()] for cell in records.splits]


def _check_repeats(file: Path, records: Records, images: Sequence[str], splits: Sequence[Split | None]) -> list[str]:
    """Return a warning if an image is repeated within a split. Raise an `InputError` if an image is in two splits."""
    if all(first != second for first, second in pairwise(sorted(images))):
        return []
    first: dict[str, int] = {}
    leaks: list[str] = []
    repeats: list[str] = []
    for row, image in enumerate(images):
        if (other := first.setdefault(image, row)) != row:
            where = f"{image}: " + ", ".join(f"{splits[r] or 'listed'} on {records.places[r]}" for r in (other, row))
            (repeats if splits[other] == splits[row] else leaks).append(where)
    if leaks:
        raise InputError(
            f"{file}: an image may be in one split only. Delete one row of each or, if they are different images, put "
            f"their folders into their paths:{first_few(leaks)}"
        )
    if repeats:
        return [f"{file}: an image is repeated on {counted(len(repeats), 'row')}; each row counts:{first_few(repeats)}"]
    return []


def _spellings(file: Path, labels: Sequence[str], notes: list[str]) -> dict[str, str]:
    """Map each label to the commonest of the spellings that differ from it only in letter case or spacing."""
    counts = Counter(labels)
    tidy = {label: tidy_label(label) for label in counts}
    chosen: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        chosen.setdefault(tidy[label].lower(), tidy[label])
    if merged := [f"{label!r} as {kept!r}" for label in set(tidy.values()) if (kept := chosen[label.lower()]) != label]:
        notes.append(f"{file}: labels that differ only in letter case are read as one:{first_few(sorted(merged))}")
    return {label: chosen[tidy[label].lower()] for label in counts}
