"""Building a manifest from a table of records, whichever format they came from, or from two other manifests."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tasks.datasets.labels import NO_ATTR, NO_SPLIT, SPLITS, Labels, require_few_pairs, tidy_label
from tasks.datasets.manifest import STAND_INS, DrawnImages, Manifest, image_name, texts_of
from tasks.errors import InputError, counted, first_few, suggest
from tasks.pairs import PairGrid

Pairs = Collection[tuple[str, str]]

RECORD = ("place", "image", "attr", "obj", "split")  # `place` says where a record is in its file, as in `line 7`
SPLIT_NAMES: dict[str, str] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BATCH = 2048


def text_table(rows: Iterable[Sequence[str]], names: Sequence[str]) -> pl.DataFrame:
    """Return rows of text as a table. Columns beyond the `names` are numbered, and short rows are filled with nulls."""
    remaining, batches = iter(rows), [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
    while batch := list(islice(remaining, _BATCH)):
        columns = enumerate(map(_text_column, zip_longest(*batch)))
        batches.append(pl.DataFrame({names[n] if n < len(names) else str(n): column for n, column in columns}))
    return pl.concat(batches, how="diagonal")


def _text_column(values: Sequence[str | None]) -> pl.Series:
    try:
        return pl.Series(values, dtype=pl.String)
    except UnicodeEncodeError:
        return pl.Series([value and value.translate(STAND_INS) for value in values], dtype=pl.String)


def mapped(column: pl.Series, function: Callable[[str], Any], dtype: type[pl.DataType] = pl.String) -> pl.Series:
    """Apply a function to a column of text, calling it once for each distinct value. Nulls stay null."""
    values = column.drop_nulls().unique()
    return column.replace_strict(values, pl.Series(list(map(function, values)), dtype=dtype), default=None).cast(dtype)


def first_rows(column: pl.Series) -> NDArray[np.int64]:
    """Return for each row the first row that has the same value. A null is like no other value."""
    row, value = pl.col("index"), pl.col(column.name)
    first = pl.when(value.is_null()).then(row).otherwise(row.min().over(value))
    return column.to_frame().with_row_index().select(first).to_series().to_numpy().astype(np.int64)


def build_manifest(
    origin: Path | str,
    records: pl.DataFrame,
    source: Path | DrawnImages,
    warnings: Sequence[str] = (),
    *,
    locate: Callable[[list[str]], Sequence[str]] = list,
    listed: Pairs = (),
) -> Manifest:
    """Validate a dataset's records, and return their manifest.

    Args:
        origin: The file or folder from which the records were read.
        records: The columns of `RECORD`, and optionally `group`. `split` is null throughout if there is none.
        source: What holds the images.
        warnings: What the user should know about how the records were read.
        locate: A function from the images' names to their paths in `source`.
        listed: Pairs whose attributes and objects join the vocabulary even if no image shows them.

    Raises:
        InputError: On an empty value other than a training image's attribute, an unknown split, or an image in two
            splits.
    """
    if records.is_empty():
        raise InputError(f"{origin}: no training images (no rows). Add a row for each image.")
    splits = mapped(records["split"], lambda cell: SPLIT_NAMES.get(cell.lower()))
    is_empty = {name: records[name] == "" for name in RECORD[1:]}
    is_empty["attr"] &= splits.ne_missing("train")
    if empty := [f"{place}: no {name}" for name, mask in is_empty.items() for place in records["place"].filter(mask)]:
        raise InputError(f"{origin}: every row needs a value in each column. Fill in or delete:{first_few(empty)}")
    for place, cell in records.filter(splits.is_null()).select("place", "split").drop_nulls().iter_rows():
        raise InputError(f"{origin}, {place}: unknown split {cell!r}. {suggest(cell, SPLITS)}")
    notes = list(warnings)
    unknown = pl.lit(None, pl.String)
    table = records.select("place", group="group" if "group" in records else unknown, digest=unknown)
    table = table.with_columns(mapped(records["image"], image_name))
    concepts = [_one_spelling(origin, records[name], notes) for name in ("attr", "obj")]
    notes += _check_repeats(origin, table.with_columns(splits))
    table = table.with_columns(path=_text_column(locate(texts_of(table["image"]))))
    sides = mapped(splits, SPLITS.index, pl.Int8).fill_null(NO_SPLIT).to_numpy(writable=True)
    return Manifest(table, _labels(origin, concepts, sides, table["group"], listed), source, str(origin), notes)


def _labels(
    origin: object, concepts: Sequence[pl.Series], splits: NDArray[np.int8], groups: pl.Series, listed: Pairs = ()
) -> Labels:
    """Turn a column of attributes and one of objects into `Labels`. Those of the `listed` pairs join the vocabulary."""
    names, numbers = [], []
    for side, column in enumerate(concepts):
        names.append(tuple(sorted({*texts_of(column.unique()), *(pair[side] for pair in listed)})))
        numbers.append(column.replace_strict(_text_column(names[-1]), range(len(names[-1]))).to_numpy())
    require_few_pairs(len(names[0]), len(names[1]), str(origin))
    shared = first_rows(groups) if groups.drop_nulls().is_duplicated().any() else None
    return Labels(names[0], names[1], PairGrid(*map(len, names)).number(numbers[0], numbers[1]), splits, groups=shared)


def _check_repeats(origin: Path | str, table: pl.DataFrame) -> list[str]:
    """Return a warning if an image is repeated within a split. Raise an `InputError` if an image is in two splits."""
    places = pl.format("{} on {}", pl.col("split").fill_null("listed"), "place")
    by_image = table.filter(pl.col("image").is_duplicated()).group_by("image", maintain_order=True)
    repeats = by_image.agg(places=places.str.join(", "), splits=pl.col("split").n_unique())
    lines = repeats["image"] + ": " + repeats["places"]
    if leaks := lines.filter(repeats["splits"] > 1).to_list():
        raise InputError(
            f"{origin}: an image may be in one split only. Delete one row of each or, if they are different images, "
            f"put their folders into their paths:{first_few(leaks)}"
        )
    about = f"{origin}: it lists {counted(len(lines), 'image')} more than once; each row counts:"
    return [about + first_few(lines.to_list())] if len(lines) else []


def _one_spelling(origin: Path | str, labels: pl.Series, notes: list[str]) -> pl.Series:
    """Replace each label by the commonest of the spellings that differ from it only in letter case or spacing."""
    counts = dict(labels.value_counts().iter_rows())
    tidy = [tidy_label(label) for label in sorted(counts, key=lambda label: (-counts[label], label))]
    chosen = {label.lower(): label for label in reversed(tidy)}
    if merged := sorted({f"{name!r} as {chosen[name.lower()]!r}" for name in tidy if chosen[name.lower()] != name}):
        notes.append(f"{origin}: labels that differ only in letter case are read as one:{first_few(merged)}")
    return mapped(labels, lambda label: chosen[tidy_label(label).lower()])


def join_manifests(fitted: Manifest, tested: Manifest, fitted_name: str) -> Manifest:
    """Return the training and validation images of `fitted`, followed by the test images of `tested`.

    Labels are matched by name, whatever their letter case. The names of the images from `fitted` start with
    `fitted_name` and a colon, as both datasets may have an image of one name. The table marks them as `borrowed`, and
    their paths stay relative to the source of `fitted`.

    Raises:
        InputError: If the two datasets have no attribute, or no object, in common.
    """
    ours, theirs, columns = fitted.labels, tested.labels, []
    for side, kind, known, names in ((0, "attribute", ours.attrs, theirs.attrs), (1, "object", ours.objs, theirs.objs)):
        spellings = {name.lower(): name for name in known}
        matched = [spellings.get(name.lower(), name) for name in names]
        if set(known).isdisjoint(matched) and NO_ATTR not in known:
            raise InputError(
                f"{tested.origin}: it has no {kind} in common with {fitted_name!r}, which `train_from` names. Labels "
                f"are matched by name: it has {names[0]!r}, and the other {known[0]!r}."
            )
        numbers = np.concatenate([ours.concept_numbers()[side], len(known) + theirs.concept_numbers()[side]])
        columns.append(_text_column([*known, *matched])[numbers])

    def joined_splits(seed: int | None) -> NDArray[np.int8]:
        first, second = (labels.at_seed(seed if labels.repeats else None).splits for labels in (ours, theirs))
        test = SPLITS.index("test")
        parts = np.where(first == test, NO_SPLIT, first), np.where(second == test, second, NO_SPLIT)
        return np.concatenate(parts, dtype=np.int8)

    borrowed = fitted.table.with_columns(image=pl.lit(f"{fitted_name}:") + pl.col("image"), borrowed=True)
    table = pl.concat([borrowed, tested.table.with_columns(borrowed=False)])
    repeats = {seed: joined_splits(seed) for seed in theirs.repeats or ours.repeats}
    labels = _labels(tested.origin, columns, joined_splits(next(iter(repeats), None)), table["group"])
    labels = replace(labels, repeats=repeats, is_drawn=ours.is_drawn)
    if ours.clusters is not None:  # only those of the training images matter
        labels = replace(labels, clusters=np.pad(ours.clusters, (0, len(theirs.pairs)), constant_values=-1))
    warnings = [*fitted.warnings, *fitted.split_notes, *tested.warnings, *tested.split_notes]
    whole = Manifest(table, labels, tested.source, tested.origin, warnings, account=[*fitted.account, *tested.account])
    used = whole.select(np.flatnonzero((np.stack([labels.splits, *repeats.values()]) != NO_SPLIT).any(axis=0)).tolist())
    return replace(used, labels=used.labels.compacted(), trains_on=fitted_name, accepts_leaks=tested.accepts_leaks)
