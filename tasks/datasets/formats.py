"""The dataset formats by the names that a sweep file uses, and the readers of those that have a fixed layout.

In `folders`, images lie in `attr_obj/` or `attr/obj/`, optionally under `train/`, `val/` and `test/`. `czsl` is the
common layout of MIT-States, UT-Zappos, VAW-CZSL, Clothing16K and C-GQA. `waterbirds` and `celeba` are the
group-robustness benchmarks, which give labels and splits as codes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

import polars as pl
from pydantic import Field, model_validator

from tasks.checkpoints.torch_file import UnreadableError, read_saved
from tasks.datasets.files import entries, find_root, locate_images, one_file, search, walk
from tasks.datasets.huggingface import HuggingFaceSpec
from tasks.datasets.labels import NO_ATTR, SPLIT_NAMES, SPLITS, Manifest, Split
from tasks.datasets.published import AUTHORS_SPLITS, BENCHMARKS, OLD_CGQA, named_by
from tasks.datasets.records import RECORD, build_manifest, text_table
from tasks.datasets.shapes import ShapesSpec
from tasks.datasets.sheet import SheetReader
from tasks.datasets.spec import DatasetSpec, Pair
from tasks.datasets.table import TableSpec
from tasks.errors import InputError, MissingInputError, counted, first_few, suggest
from tasks.images.decoding import SUFFIXES
from tasks.spec import Spec, SweepPath
from tasks.textfile import read_text, require_file

Parts = tuple[str, ...]
METADATA = "metadata_compositional-split-natural.t7"

_UNUSED = "NA"
_ZAPPOS = "ut-zap50k-images"
_KEYS = ("image", "attr", "obj", "set")
_SPLIT_CODES = {"0": "train", "1": "val", "2": "test", **SPLIT_NAMES}
_PLACE_CODES, _BIRD_CODES = {"0": "land", "1": "water", "": NO_ATTR}, {"0": "landbird", "1": "waterbird"}
_ATTRIBUTES, _PARTITION, _IMAGES = "list_attr_celeba", "list_eval_partition", "img_align_celeba"
# The labels for yes and no in the usual columns. `dark` stands for any hair that is not blond.
_LABELS = {"male": ("male", "female"), "blond_hair": ("blond", "dark")}
_TO_SPACES = str.maketrans(',;"', "   ")


class FoldersSpec(DatasetSpec):
    """A dataset whose labels are the names of the folders under `path`.

    `separator` is the text between the attribute and the object in a folder's name. By default it is detected.
    """

    path: SweepPath
    separator: Annotated[str, Field(min_length=1)] | None = None

    def read(self) -> Manifest:
        if not self.path.is_dir():
            raise MissingInputError(f"{self.path}: no such folder. Correct the dataset's path.")
        files = list(walk(self.path))
        images = [parts for parts in files if parts[-1].lower().endswith(SUFFIXES)]
        nested = [parts for parts in images if len(parts) > 1]
        if not nested:
            raise InputError(f"{self.path}: no images lie in its subfolders. Name those `attr_obj` or `attr/obj`.")
        ignored = ["/".join(parts) for parts in set(images) ^ {parts for parts in files if len(parts) > 1}]
        note = f"{self.path}: {counted(len(ignored), 'file')} ignored, as no image in a pair's folder:"
        notes = [note + first_few(sorted(ignored), limit=5)] if ignored else []

        folders = {parts[:-1] for parts in nested}
        start = 0  # skip leading folders that hold every image, such as `images`: they name no label
        while len({folder[start] for folder in folders}) == 1 and min(map(len, folders)) > start + 1:
            start += 1
        has_splits = all(folder[start].lower() in SPLIT_NAMES and len(folder) > start + 1 for folder in folders)
        tops = {folder[start] for folder in folders if len(folder) > start + 1}
        others = sorted(top for top in tops if top.lower() not in SPLIT_NAMES)
        if others and "train" in map(str.lower, tops):
            raise InputError(
                f"{self.path}: beside `train` there are folders that name no split. Rename them `val` or `test`, or "
                f"move them away:{first_few(others)}"
            )
        pair_start = start + 1 if has_splits else start
        pairs = self._pairs({folder[pair_start:] for folder in folders})
        rows = [(*["/".join(parts)] * 2, *pairs[parts[pair_start:-1]], *parts[start:pair_start]) for parts in nested]
        records = text_table(rows, RECORD)
        return build_manifest(self.path, records, self.path, notes, locate=lambda _: [row[0] for row in rows])

    def _pairs(self, folders: Collection[Parts]) -> dict[Parts, tuple[str, str]]:
        """Return the attribute and the object that each folder's path names."""
        depths = {len(folder): "/".join(folder) for folder in sorted(folders, reverse=True)}
        if set(depths) == {2}:
            return {folder: (folder[0], folder[1]) for folder in folders}
        if set(depths) != {1}:
            raise InputError(
                f"{self.path}: images must all lie in `attr_obj/`, or all in `attr/obj/`. There are some in:"
                + first_few(list(depths.values()))
            )
        names = sorted(folder[0] for folder in folders)
        marks = [self.separator] if self.separator else ["+", "_", " "]
        misfits = {mark: [name for name in names if name.count(mark) != 1] for mark in marks}
        fitting = [mark for mark in misfits if not misfits[mark]]
        if not fitting or (len(fitting) > 1 and "+" not in fitting):
            raise InputError(
                f"{self.path}: it is unclear where the attribute ends in these folders' names. Each needs exactly one "
                "`_`, space or `+` to cut at; set `separator` to choose, or use `attr/obj/` folders:"
                + first_few(min(misfits.values(), key=len) or names)
            )
        return {(name,): (name.partition(fitting[0])[0], name.partition(fitting[0])[2]) for name in names}


class CzslSpec(DatasetSpec):
    """A dataset in the common layout.

    `path` is the dataset's folder or its `.t7` file. Set `images` if the folder of images is somewhere unusual.
    """

    path: SweepPath
    images: SweepPath | None = None

    def read(self) -> Manifest:
        root = find_root(self.path)
        patterns = (METADATA, "metadata*.t7", "metadata*.t7.gz")
        if file := self.path if self.path.is_file() else one_file(root, *patterns, depth=1):
            return read_common_layout(root, file, self.images)
        if search(root, "train_part1.json"):
            raise InputError(
                f"{root}: this is VAW itself, which has many labels an object and no compositional split. "
                "VAW-CZSL is a release of its own: see `orch data get vaw-czsl`."
            )
        advice = f"Run `orch data get {name}`" if (name := named_by(root)) else "See `orch data get --help`"
        raise MissingInputError(
            f"{root}: there is no {METADATA}, which gives each image's labels and split. It is a download of its own, "
            f"apart from the images. {advice}, or use `format: folders` to have a split made. {AUTHORS_SPLITS}"
        )


def read_common_layout(root: Path, file: Path, images: Path | None = None) -> Manifest:
    """Return the manifest of the dataset that a `.t7` metadata file describes.

    An image's split comes from the `set` field of its record. The pair lists cannot give the split, because one pair
    may be in several lists.
    """
    numbered = [(n, r) for n, r in enumerate(read_t7(file), start=1) if _UNUSED not in (r["attr"], r["set"])]
    if not numbered:
        raise InputError(f"{file}: it has no usable record. Download it again.")
    notes: list[str] = []
    lists_folder = file.with_name(file.name.removeprefix("metadata_").partition(".t7")[0])
    lists = read_pair_lists(lists_folder, {(r["attr"], r["obj"]) for _, r in numbered}, notes)
    listed = set[Pair]().union(*lists.values())
    if lists:
        kept = [(n, r) for n, r in numbered if (r["attr"], r["obj"]) in listed]
        if unlisted := len(numbered) - len(kept):
            notes.append(f"{file}: {counted(unlisted, 'record')} left out, as no list has their pairs.")
        numbered = kept
        trained = {(r["attr"], r["obj"]) for _, r in kept if r["set"] == "train"}
        for pairs, what in (
            (lists["train"] - trained, "with no training image, which count as unseen"),
            (trained - lists["train"], "too few: these have training images, and count as seen"),
        ):
            if pairs:
                names = first_few([" ".join(pair) for pair in sorted(pairs)], limit=5)
                notes.append(f"{lists_folder / 'train_pairs.txt'} lists {counted(len(pairs), 'pair')} {what}:{names}")
    records = text_table(((f"record {n}", *(record[key] for key in _KEYS)) for n, record in numbered), RECORD)
    paths = _locate(root, file.parent, images, [record for _, record in numbered])
    manifest = build_manifest(file, records, root, notes, locate=lambda _: paths)
    manifest = replace(manifest, listed=listed - {(r["attr"], r["obj"]) for _, r in numbered})
    # The numbers of attributes and objects tell which benchmark this is, or else the folder's name does.
    shapes = {known.shape: name for name, known in BENCHMARKS.items() if known.shape != (2, 2)} | {OLD_CGQA: "cgqa"}
    return replace(manifest, benchmark=shapes.get(manifest.labels.shape) or named_by(root))


def read_pair_lists(folder: Path, recorded: Collection[Pair], notes: list[str]) -> dict[Split, set[Pair]]:
    """Return the pairs that are listed for each split, or nothing unless all three lists exist.

    Labels are respelled to match the `recorded` pairs, which come from the `.t7` file. Warnings are added to `notes`.
    """
    paths = {split: folder / f"{split}_pairs.txt" for split in SPLITS}
    if absent := [path.name for path in paths.values() if not path.is_file()]:
        if len(absent) < len(paths):
            notes.append(f"{folder} lacks {' and '.join(absent)}, so the pairs are taken from the records alone.")
        return {}
    attrs, objs = ({_normalised(name): name for name in names} for names in zip(*recorded, strict=True))
    lines = {_normalised(" ".join(pair)): pair for pair in recorded}

    def pair_of(path: Path, number: int, line: str) -> Pair:
        if "+" not in line and _normalised(line) in lines:  # either label may hold spaces
            return lines[_normalised(line)]
        parts = line.split("+" if "+" in line else None, 1)
        if len(parts) < 2 or not all(map(str.strip, parts)):
            raise InputError(
                f"{path}, line {number}: expected `attribute object` or `attribute+object`, not {line[:80]!r}."
            )
        return attrs.get(_normalised(parts[0]), parts[0].strip()), objs.get(_normalised(parts[1]), parts[1].strip())

    numbered = {split: enumerate(read_text(path, notes).split("\n"), 1) for split, path in paths.items()}
    return {split: {pair_of(paths[split], n, line) for n, line in numbered[split] if line.strip()} for split in SPLITS}


def _normalised(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())


def _locate(root: Path, home: Path, chosen: Path | None, records: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the path of each record's image, relative to `root`.

    In a reorganised copy, an image is at the path in its record's `image` field. In a raw download, it is in a folder
    named `attr obj`, or at the path in the `_image` field.

    Args:
        root: The dataset's folder.
        home: The folder of the `.t7` file.
        chosen: The folder of images that the user named, if any. No other folder is then searched.
        records: The records of the `.t7` file.
    """
    spaced = [r["image"].replace(f"{r['attr']}_{r['obj']}/", f"{r['attr']} {r['obj']}/", 1) for r in records]
    spellings = [r["image"] for r in records], spaced, [r.get("_image") for r in records]
    names = ("images", "images/images", "release_dataset/images", "_images", _ZAPPOS, f"images/{_ZAPPOS}")
    places = [base / name for base in dict.fromkeys((home, root)) for name in names]
    places += [root.parent / "release_dataset/images", root.parent / _ZAPPOS, home]
    folders = [chosen] if chosen else [folder for folder in places if folder.is_dir() or folder == places[0]]
    return locate_images(root, folders, spellings)


def read_t7(path: Path) -> list[dict[str, str]]:
    """Return the records of a `.t7` file. Each record has at least the keys `image`, `attr`, `obj` and `set`.

    Raises:
        InputError: If the file is not a list of such records.
    """
    require_file(path, "the dataset's metadata")
    try:
        records = read_saved(path).content
    except UnreadableError as error:
        raise InputError(f"{error}. It must be the dataset's metadata_*.t7.") from None
    if not isinstance(records, list | tuple):
        raise InputError(f"{path}: this is no list of records; it may be a cache. Give the dataset's metadata_*.t7.")
    if records and all(isinstance(record, dict) and "attr" in record and "set" not in record for record in records):
        raise InputError(
            f"{path}: its records have no `set`, so this is the older split of 2018, which has no validation images "
            f"and tests no seen pair. Published results use {METADATA}, which `orch data get` fetches. To study the "
            "older split, list its images with their splits, and use `format: table`."
        )
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in _KEYS):
            raise InputError(f"{path}, record {number}: expected text for each of {', '.join(_KEYS)}.")
    return [{key: value for key, value in record.items() if isinstance(value, str)} for record in records]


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
        lists = (search(root, f"{name}*.txt") or search(root, f"{name}*.csv") for name in (_ATTRIBUTES, _PARTITION))
        attributes, partition = (files[0] if files else None for files in lists)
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


FORMATS: dict[str, type[DatasetSpec]] = {
    "table": TableSpec,
    "huggingface": HuggingFaceSpec,
    "folders": FoldersSpec,
    "czsl": CzslSpec,
    "waterbirds": WaterbirdsSpec,
    "celeba": CelebaSpec,
    "shapes": ShapesSpec,
}
