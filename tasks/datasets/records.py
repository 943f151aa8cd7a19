"""Checking a dataset's records, whichever format they came from."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tasks.datasets.base import Manifest, image_name
from tasks.datasets.labels import SPLITS, Labels, Split
from tasks.errors import InputError, counted, first_few, suggest

_SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


class Record(NamedTuple):
    """One image as a file lists it, and its `place` there, such as `line 7`."""

    place: str
    image: str
    attr: str
    obj: str
    split: str


def build_manifest(file: Path, records: Sequence[Record], folder: Path, warnings: Sequence[str] = ()) -> Manifest:
    """The manifest of the records of `file`, whose images lie in `folder`.

    Raises:
        InputError: On an empty value, an unknown split, an image in two splits, or no training or test images.
    """
    notes = list(warnings)
    if empty := [f"{r.place}: no {Record._fields[r.index('')]}" for r in records if "" in r]:
        raise InputError(f"{file}: every row needs a value in each column. Fill in or delete:{first_few(empty)}")
    images, splits = [image_name(record.image) for record in records], [_split(file, record) for record in records]
    notes += _check_repeats(file, records, images, splits)
    counts = Counter(splits)
    for split, name in (("train", "training"), ("test", "test")):
        if split not in counts:
            found = ", ".join(f"{count:,} {split}" for split, count in counts.items()) or "no rows"
            raise InputError(f"{file}: no {name} images ({found}). Give some rows the split {split!r}.")
    attrs = _unify(file, [record.attr for record in records], notes)
    objs = _unify(file, [record.obj for record in records], notes)
    return Manifest(images, Labels.from_names(attrs, objs, splits), folder, notes)


def _split(file: Path, record: Record) -> Split:
    if split := _SPLIT_NAMES.get(record.split.lower()):
        return split
    raise InputError(f"{file}, {record.place}: unknown split {record.split!r}. {suggest(record.split, SPLITS)}")


def _check_repeats(file: Path, records: Sequence[Record], images: Sequence[str], splits: Sequence[Split]) -> list[str]:
    first: dict[str, int] = {}
    leaks: list[str] = []
    repeats: list[str] = []
    for row, image in enumerate(images):
        if (other := first.setdefault(image, row)) != row:
            where = f"{image}: {splits[other]} on {records[other].place}, {splits[row]} on {records[row].place}"
            (repeats if splits[other] == splits[row] else leaks).append(where)
    if leaks:
        raise InputError(f"{file}: an image may be in one split only. Delete one row of each:{first_few(leaks)}")
    if repeats:
        return [f"{file}: an image is repeated on {counted(len(repeats), 'row')}; each row counts:{first_few(repeats)}"]
    return []


def _unify(file: Path, labels: Sequence[str], notes: list[str]) -> list[str]:
    """Give labels that differ only in letter case or spacing their commonest spelling."""
    tidy = cache(lambda label: " ".join(unicodedata.normalize("NFC", label).split()))
    chosen: dict[str, str] = {}
    spelling: dict[str, str] = {}
    for label, _ in Counter(map(tidy, labels)).most_common():
        spelling[label] = chosen.setdefault(label.lower(), label)
    if merged := [f"{label!r} as {kept!r}" for label, kept in spelling.items() if label != kept]:
        notes.append(f"{file}: labels that differ only in letter case are read as one:{first_few(merged)}")
    return [spelling[tidy(label)] for label in labels]
