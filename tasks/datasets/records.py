"""Building a manifest from a table of records, whichever format they came from, or from two other manifests."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path

import polars as pl

from tasks.datasets.labels import NO_ATTR, SPLIT_NAMES, SPLITS, STAND_INS, DrawnImages, Manifest, image_name, tidy_label
from tasks.errors import InputError, counted, first_few, suggest

RECORD = ("place", "image", "attr", "obj", "split")  # `place` says where a record is in its file, as in `line 7`
_BATCH = 2048
WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")
_STRAY_AT_ENDS = re.compile(r"""^[\s,;:!?'"`*_“”\u2018\u2019]+|[\s.,;:!?'"`*_“”\u2018\u2019]+$""")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s._\u2010-\u2014-]+(?=[^\W\d_])")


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


def mapped(column: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """Apply a function to a column of text, calling it once for each distinct value. Nulls stay null."""
    values = column.drop_nulls().unique()
    return column.replace(values, pl.Series(list(map(function, values)), dtype=pl.String))


def unpunctuated(value: str) -> str:
    """Return a value without stray punctuation. Marks with a meaning, as in `A+`, `-1` and `1.5`, are not stray."""
    plain = _STRAY_AT_ENDS.sub("", unicodedata.normalize("NFKC", value).lower())
    return number[1] if (number := WHOLE_NUMBER.fullmatch(plain)) else _BETWEEN_WORDS.sub(" ", plain)


def build_manifest(
    origin: Path | str,
    records: pl.DataFrame,
    source: Path | DrawnImages,
    warnings: Sequence[str] = (),
    *,
    locate: Callable[[list[str]], Sequence[str]] = list,
) -> Manifest:
    """Validate a dataset's records, and return their manifest.

    Args:
        origin: The file or folder from which the records were read.
        records: The columns of `RECORD`, and optionally `group`. `split` is null throughout if there is none.
        source: What holds the images.
        warnings: What the user should know about how the records were read.
        locate: A function from the images' names to their paths in `source`.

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
    table = records.select("place", group="group" if "group" in records else unknown, digest=unknown, cluster=None)
    concepts = [_one_spelling(origin, records[name], notes) for name in ("attr", "obj")]
    table = table.with_columns(mapped(records["image"], image_name), *concepts, splits)
    places = pl.format("{} on {}", pl.col("split").fill_null("listed"), "place")
    by_image = table.filter(pl.col("image").is_duplicated()).group_by("image", maintain_order=True)
    repeats = by_image.agg(line=pl.first("image") + ": " + places.str.join(", "), splits=pl.col("split").n_unique())
    if leaks := repeats.filter(pl.col("splits") > 1)["line"].to_list():
        raise InputError(
            f"{origin}: an image may be in one split only. Delete one row of each or, if they are different images, "
            f"put their folders into their paths:{first_few(leaks)}"
        )
    if lines := repeats["line"].to_list():
        count = counted(len(lines), "image")
        notes.append(f"{origin}: it lists {count} more than once; each row counts:{first_few(lines)}")
    manifest = Manifest(table, source, str(origin), notes)
    return replace(manifest, table=table.with_columns(path=_text_column(locate(manifest.images))))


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
    seeds = tested.seeds or fitted.seeds

    def part(manifest: Manifest, sides: list[str]) -> pl.DataFrame:
        own = {f"split {seed}": f"split {seed}" if manifest.seeds else "split" for seed in seeds}
        own["split"] = next(iter(own.values()), "split")
        kept = {name: pl.when(pl.col(column).is_in(sides)).then(column) for name, column in own.items()}
        return manifest.table.with_columns(**kept).filter(pl.any_horizontal(pl.col(*own).is_not_null()))

    borrowed = part(fitted, ["train", "val"]).with_columns(image=pl.lit(f"{fitted_name}:") + pl.col("image"))
    added = part(tested, ["test"]).with_columns(cluster=-1)  # only the training images' clusters matter
    for role, kind in (("attr", "attribute"), ("obj", "object")):
        known, names = fitted.table[role].unique().sort(), tested.table[role].unique().sort()
        spellings = {name.lower(): name for name in known}
        matched = {name: spellings[name.lower()] for name in names if name.lower() in spellings}
        if not matched and NO_ATTR not in known:
            raise InputError(
                f"{tested.origin}: it has no {kind} in common with {fitted_name!r}, which `train_from` names. Labels "
                f"are matched by name: it has {names[0]!r}, and the other {known[0]!r}."
            )
        added = added.with_columns(pl.col(role).replace(matched))
    return Manifest(
        pl.concat([borrowed.with_columns(borrowed=True), added.with_columns(borrowed=False)], how="diagonal_relaxed"),
        tested.source,
        tested.origin,
        [*fitted.warnings, *fitted.split_notes, *tested.warnings, *tested.split_notes],
        seeds=seeds,
        is_drawn=fitted.is_drawn,
        account=[*fitted.account, *tested.account],
        trains_on=fitted_name,
        accepts_leaks=tested.accepts_leaks,
    )
