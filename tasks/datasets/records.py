"""Validating a dataset's records and building its manifest, whichever format the records came from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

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
    """One image as a label file lists it. `place` is the record's location in the file, such as `line 7`.

    `split` is None if the file gives no split, and `group` if it names no patient, product, video or the like.
    """

    place: str
    image: str
    attr: str
    obj: str
    split: str | None = None
    group: str | None = None


def _tidy_records(file: Path, records: Sequence[Record], notes: list[str]) -> list[Record]:
    """Return the records with one spelling for each label. A warning about merged labels is added to `notes`.

    Raises:
        InputError: If a record has an empty value, or there are too many attributes and objects.
    """
    if empty := [f"{r.place}: no {Record._fields[r.index('')]}" for r in records if "" in r]:
        raise InputError(f"{file}: every row needs a value in each column. Fill in or delete:{first_few(empty)}")
    attrs = _spellings(file, [record.attr for record in records], notes)
    objs = _spellings(file, [record.obj for record in records], notes)
    require_few_pairs(len(set(attrs.values())), len(set(objs.values())), str(file))
    return [
        r if attrs[r.attr] == r.attr and objs[r.obj] == r.obj else r._replace(attr=attrs[r.attr], obj=objs[r.obj])
        for r in records
    ]


def _group_name(group: str) -> str:
    """Return one spelling of a group's name, so that `P1` and `p1`, or `007` and `7.0`, stay on one side together."""
    name = tidy_label(group).lower().removesuffix(".0")
    return name.lstrip("0") or "0" if name.isdecimal() else name


def build_manifest(
    file: Path,
    records: Sequence[Record],
    folder: Path,
    warnings: Sequence[str] = (),
    listed: Iterable[tuple[str, str]] = (),
) -> Manifest:
    """Validate the records that were read from `file`, and return their manifest.

    Image paths are relative to `folder`. The attributes and objects of the `listed` pairs join the vocabulary even if
    no image shows them.

    Raises:
        InputError: On an empty value, an unknown split, or an image in two splits.
    """
    if not records:
        raise InputError(f"{file}: no training images (no rows). Add a row for each image.")
    notes = list(warnings)
    records = _tidy_records(file, records, notes)
    images, splits = [image_name(record.image) for record in records], [_split(file, record) for record in records]
    notes += _check_repeats(file, records, images, splits)
    labels = Labels.from_names([record.attr for record in records], [record.obj for record in records], splits, listed)
    groups = None if records[0].group is None else [_group_name(str(record.group)) for record in records]
    return Manifest(images, labels, folder, notes, origin=str(file), groups=groups)


def _split(file: Path, record: Record) -> Split | None:
    if record.split is None:
        return None
    if split := SPLIT_NAMES.get(record.split.lower()):
        return split
    raise InputError(f"{file}, {record.place}: unknown split {record.split!r}. {suggest(record.split, SPLITS)}")


def _check_repeats(
    file: Path, records: Sequence[Record], images: Sequence[str], splits: Sequence[Split | None]
) -> list[str]:
    """Return a warning if an image is repeated within a split. Raise an `InputError` if an image is in two splits."""
    first: dict[str, int] = {}
    leaks: list[str] = []
    repeats: list[str] = []
    for row, image in enumerate(images):
        if (other := first.setdefault(image, row)) != row:
            where = f"{image}: " + ", ".join(f"{splits[r] or 'listed'} on {records[r].place}" for r in (other, row))
            (repeats if splits[other] == splits[row] else leaks).append(where)
    if leaks:
        raise InputError(f"{file}: an image may be in one split only. Delete one row of each:{first_few(leaks)}")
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
