"""The formats `waterbirds` and `celeba`: the group-robustness benchmarks, which give labels and splits as codes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import model_validator

from tasks.datasets.czsl import METADATA, read_common_layout
from tasks.datasets.labels import NO_ATTR
from tasks.datasets.manifest import Manifest
from tasks.datasets.published import entries, find_root, locate_images, one_file, search
from tasks.datasets.records import SPLIT_NAMES, build_manifest
from tasks.datasets.sheet import SheetReader
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, suggest
from tasks.spec import Spec, SweepPath
from tasks.textfile import read_text

_SPLIT_CODES = {"0": "train", "1": "val", "2": "test", **SPLIT_NAMES}
_PLACE_CODES, _BIRD_CODES = {"0": "land", "1": "water", "": NO_ATTR}, {"0": "landbird", "1": "waterbird"}
_ATTRIBUTES, _PARTITION, _IMAGES = "list_attr_celeba", "list_eval_partition", "img_align_celeba"
# The labels for yes and no in the usual columns. `dark` stands for any hair that is not blond.
_LABELS = {"male": ("male", "female"), "blond_hair": ("blond", "dark")}
_TO_SPACES = str.maketrans(',;"', "   ")


class WaterbirdsSpec(DatasetSpec):
    """Waterbirds, in the folder or the `metadata.csv` at `path`. An image's attribute is its background."""

    path: SweepPath

    def read(self) -> Manifest:
        root = find_root(self.path)
        if (file := self.path if self.path.is_file() else one_file(root, "metadata.csv", "metadata*.csv*")) is None:
            return _reorganised(root, "waterbirds", "metadata.csv")
        sheet = SheetReader(file, dict.fromkeys(["img_filename", "place", "y", "split"], ())).read()
        records = pl.DataFrame({"place": f"{sheet.unit} " + sheet.numbers, "image": sheet.column("img_filename")})
        records = records.with_columns(
            attr=_decoded(sheet.column("place"), _PLACE_CODES, file, records["place"], "place"),
            obj=_decoded(sheet.column("y"), _BIRD_CODES, file, records["place"], "y"),
            split=_decoded(sheet.column("split"), _SPLIT_CODES, file, records["place"], "split"),
        )
        folders = [file.parent, *_pair_folders([root, file.parent, root.parent / "waterbirds"])]

        def locate(names: list[str]) -> list[str]:
            return locate_images(root, folders, [names, [name.rpartition("/")[2] for name in names]])

        return replace(build_manifest(file, records, root, locate=locate), benchmark="waterbirds")


class CelebaColumns(Spec):
    """Two of CelebA's 40 headings: `obj` is the target to predict, and `attr` the spurious attribute."""

    attr: str = "Male"
    obj: str = "Blond_Hair"

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        if self.attr.lower() == self.obj.lower():
            raise ValueError(f"`attr` and `obj` are both {self.attr}. Name two columns")
        return self


class CelebaSpec(DatasetSpec):
    """The official CelebA or Kaggle's copy, in the folder `path`. Set `images` if the images are somewhere unusual."""

    path: SweepPath
    images: SweepPath | None = None
    columns: CelebaColumns = CelebaColumns()

    def read(self) -> Manifest:
        root = find_root(self.path)
        attributes, partition = (_find_list(root, name) for name in (_ATTRIBUTES, _PARTITION))
        is_usual = (self.columns.attr.lower(), self.columns.obj.lower()) == tuple(_LABELS)
        if attributes is None and is_usual:
            return _reorganised(root, "celeba", f"{_ATTRIBUTES}.txt or .csv")
        if attributes is None:
            raise MissingInputError(f"{root}: `columns` needs {_ATTRIBUTES}.txt or .csv. See `orch data get celeba`.")
        if partition is None:
            raise MissingInputError(f"{root}: there is no {_PARTITION}.txt or .csv. See `orch data get celeba`.")
        labelled, splits = read_attributes(attributes, self.columns), read_partition(partition)
        records, notes = labelled.join(splits, "image", maintain_order="left"), []
        if count := len(labelled) + len(splits) - 2 * len(records):
            notes.append(f"{root}: {counted(count, 'image')} left out, as only one of its two lists has each.")
        homes = [self.images] if self.images else search(root, _IMAGES) or [root / _IMAGES]
        folders = [*homes, *(home / _IMAGES for home in homes), root / "images"]
        folders += _pair_folders([root, attributes.parent])
        manifest = build_manifest(partition, records, root, notes, locate=lambda n: locate_images(root, folders, [n]))
        return replace(manifest, benchmark="celeba" if is_usual else None)


def _find_list(root: Path, name: str) -> Path | None:
    return next((files[0] for suffix in ("*.txt", "*.csv") if (files := search(root, name + suffix))), None)


def _pair_folders(homes: Iterable[Path]) -> list[Path]:
    """Return the folders `images/attr_obj` into which a common script moves a benchmark's images."""
    return [Path(entry.path) for home in homes for entry in entries(home / "images") if entry.is_dir()]


def _read_list(file: Path) -> tuple[list[str], pl.DataFrame]:
    """Return the headings of one of CelebA's lists, and each row's `place`, `image`, and the `values` after that.

    Copies of CelebA use different separators. No value contains a space, so every separator is treated as a space.
    """
    lines = pl.DataFrame({"text": read_text(file).translate(_TO_SPACES).split("\n")}).with_row_index(offset=1)
    parts = pl.col("text").str.extract_groups(r"(?i)(?<image>\S+\.(?:jpe?g|png))\s(?<values>.*)").struct.unnest()
    lines = lines.filter(pl.col("text").str.contains(r"\S")).with_columns(parts, place=pl.format("line {}", "index"))
    start = lines["image"].is_not_null().arg_max() or 0
    rows = lines[start:].with_columns(pl.col("values").fill_null("").str.extract_all(r"\S+"))
    widths = rows["values"].list.len()
    for place in rows["place"].filter((widths == 0) | (widths != widths.first())):
        raise InputError(f"{file}, {place}: expected an image's name and a value for each heading. Is it cut off?")
    return lines["text"][start - 1].split() if start else [], rows


def read_attributes(file: Path, columns: CelebaColumns) -> pl.DataFrame:
    """Return the `place`, `image`, `attr` and `obj` of each row in CelebA's list of attributes."""
    headings, rows = _read_list(file)
    # Columns are counted from the right, because the first may have no heading.
    places = {heading.lower(): place - len(headings) for place, heading in enumerate(headings)}
    for role, heading in columns:
        if heading.lower() not in places or not 0 <= len(headings) - len(rows["values"][0]) <= 2:
            raise InputError(f"{file}: there is no column {heading!r} with values. {suggest(heading, headings)}")
        words = heading.lower().replace("_", " ")
        yes, no = _LABELS.get(heading.lower(), (words, f"not {words}"))
        cells = rows["values"].list.get(places[heading.lower()], null_on_oob=True)
        codes = {"1": yes, "-1": no, "0": no}  # torchvision writes 0 for -1
        rows = rows.with_columns(_decoded(cells, codes, file, rows["place"], heading).alias(role))
    return rows.select("place", "image", "attr", "obj")


def read_partition(file: Path) -> pl.DataFrame:
    """Return the `image` and the `split` of each row in CelebA's partition."""
    _, rows = _read_list(file)
    splits = _decoded(rows["values"].list.last(), _SPLIT_CODES, file, rows["place"], "partition")
    return rows.select("image", split=splits)


def _decoded(cells: pl.Series, codes: Mapping[str, str], file: Path, places: pl.Series, heading: str) -> pl.Series:
    """Return the labels or splits that a column's codes stand for, or raise an `InputError` that names the place."""
    meanings = cells.str.to_lowercase().str.strip_suffix(".0").replace_strict(codes, default=None)
    for row in meanings.is_null().arg_true():
        expected = ", ".join(code for code in codes if code and not code.isalpha())
        raise InputError(f"{file}, {places[row]}: `{heading}` must be one of {expected}, but is {cells[row]!r}.")
    return meanings


def _reorganised(root: Path, benchmark: str, missing: str) -> Manifest:
    """Read a copy of a benchmark that was converted to the `czsl` layout and lacks its original label files.

    Raises:
        MissingInputError: If `root` has no `czsl` metadata either. The message names the `missing` label file.
    """
    if not (files := search(root, METADATA, depth=1)):
        raise MissingInputError(f"{root}: there is no {missing}. See `orch data get {benchmark}`.")
    manifest = read_common_layout(root, files[0])
    table = manifest.table.with_columns(pl.col("obj").replace("blonde", "blond"))
    return replace(manifest, table=table, benchmark=benchmark)
