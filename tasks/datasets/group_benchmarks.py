"""The formats `waterbirds` and `celeba`: the group-robustness benchmarks, which give labels and splits as codes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import model_validator

from tasks.datasets.czsl import METADATA, read_common_layout
from tasks.datasets.labels import NO_ATTR
from tasks.datasets.layout import by_file_name, find_root, locate_images, one_file, search, under
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import RECORD, SPLIT_NAMES, build_manifest, text_table
from tasks.datasets.sheet import SheetReader
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, suggest
from tasks.spec import Spec, SweepPath
from tasks.textfile import read_text

_SPLIT_CODES = {"0": "train", "1": "val", "2": "test", **SPLIT_NAMES}
_BIRD_CODES = {
    "place": {"0": "land", "1": "water", "": NO_ATTR},
    "y": {"0": "landbird", "1": "waterbird"},
    "split": _SPLIT_CODES,
}
_ATTRIBUTES, _PARTITION, _IMAGES = "list_attr_celeba", "list_eval_partition", "img_align_celeba"
# The labels for yes and no in the usual columns. `dark` stands for any hair that is not blond.
_LABELS = {"male": ("male", "female"), "blond_hair": ("blond", "dark")}
_IMAGE_NAME = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
_TO_SPACES = str.maketrans(',;"', "   ")


class WaterbirdsSpec(DatasetSpec):
    """Waterbirds, in the folder or the `metadata.csv` at `path`. An image's attribute is its background."""

    path: SweepPath

    def read(self) -> Manifest:
        root = find_root(self.path)
        if (file := self.path if self.path.is_file() else one_file(root, "metadata.csv", "metadata*.csv*")) is None:
            return _reorganised(root, "waterbirds", "metadata.csv")
        sheet, rows = SheetReader(file, dict.fromkeys(["img_filename", *_BIRD_CODES], ())).read(), []
        for place, row in sheet.rows:
            labels = (_decoded(codes, row[sheet.places[key]], file, place, key) for key, codes in _BIRD_CODES.items())
            rows.append((place, row[sheet.places["img_filename"]], *labels))

        def locate(names: list[str]) -> list[str]:
            moved = [by_file_name(root, h / "images", names) for h in (root, file.parent, root.parent / "waterbirds")]
            return locate_images(root, len(names), [under(root, file.parent, names), *moved])

        return replace(build_manifest(file, text_table(rows, RECORD), root, locate=locate), benchmark="waterbirds")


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
        labelled, splits = list(_read_attributes(attributes, self.columns)), dict(_read_partition(partition))
        rows = [(*entry, splits[entry[1]]) for entry in labelled if entry[1] in splits]
        unmatched = len(labelled) + len(splits) - 2 * len(rows)
        note = (
            f"{root}: {counted(unmatched, 'image')} left out, as only {attributes.name} or {partition.name} has each."
        )

        def locate(names: list[str]) -> list[str]:
            homes = [self.images] if self.images else search(root, _IMAGES) or [root / _IMAGES]
            layouts = [under(root, folder, names) for home in homes for folder in (home, home / _IMAGES)]
            moved = [by_file_name(root, home / "images", names) for home in (root, attributes.parent)]
            return locate_images(root, len(names), [*layouts, under(root, root / "images", names), *moved])

        manifest = build_manifest(partition, text_table(rows, RECORD), root, [note] if unmatched else [], locate=locate)
        return replace(manifest, benchmark="celeba" if is_usual else None)


def _find_list(root: Path, name: str) -> Path | None:
    return next((files[0] for suffix in ("*.txt", "*.csv") if (files := search(root, name + suffix))), None)


def _lines(file: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location (such as `line 7`) and the values of each non-empty line.

    Copies of CelebA use different separators. No value contains a space, so every separator is treated as a space.
    """
    for number, line in enumerate(read_text(file).translate(_TO_SPACES).split("\n"), start=1):
        if values := line.split():
            yield f"line {number}", values


def _read_attributes(file: Path, columns: CelebaColumns) -> Iterator[tuple[str, str, str, str]]:
    """Yield each image's location in the file, name, attribute and object.

    Columns are counted from the right, because the first column may have no heading.
    """
    lines, wanted = _lines(file), (columns.attr, columns.obj)
    known = {name.lower() for name in (*wanted, *_LABELS)}
    headings = next((values for _, values in lines if known.intersection(map(str.lower, values))), None)
    if headings is None:
        raise InputError(f"{file}: no line has the headings {' and '.join(wanted)}. Is it CelebA's list of attributes?")
    header, readings = [heading.lower() for heading in headings], []
    for heading in wanted:
        if heading.lower() not in header:
            raise InputError(f"{file}: there is no column {heading!r}. {suggest(heading, headings)}")
        words = heading.lower().replace("_", " ")
        yes, no = _LABELS.get(heading.lower(), (words, f"not {words}"))
        codes = {"1": yes, "-1": no, "0": no}  # torchvision writes 0 for -1
        readings.append((heading, header.index(heading.lower()) - len(header), codes))
    width = None
    for place, values in lines:
        width = width or len(values)
        name = next((value for value in values[:2] if _IMAGE_NAME.search(value)), None)
        if name is None or len(values) != width or not 0 <= width - len(header) <= 2:
            raise InputError(f"{file}, {place}: expected an image's name and a value for each heading. Is it cut off?")
        attr, obj = (_decoded(codes, values[column], file, place, heading) for heading, column, codes in readings)
        yield place, name, attr, obj


def _read_partition(file: Path) -> Iterator[tuple[str, str]]:
    started = False
    for place, values in _lines(file):
        if len(values) >= 2 and _IMAGE_NAME.search(values[-2]):
            started = True
            yield values[-2], _decoded(_SPLIT_CODES, values[-1], file, place, "partition")
        elif started:
            raise InputError(f"{file}, {place}: expected an image's name and its partition. Is it cut off?")


def _decoded(codes: Mapping[str, str], value: str, file: Path, place: str, column: str) -> str:
    """Return the label or split that a code stands for, or raise an `InputError` that says where the code was read."""
    if (meaning := codes.get(value.lower().removesuffix(".0"))) is None:
        expected = ", ".join(code for code in codes if code and not code.isalpha())
        raise InputError(f"{file}, {place}: `{column}` must be one of {expected}, but is {value!r}.")
    return meaning


def _reorganised(root: Path, benchmark: str, missing: str) -> Manifest:
    """Read a copy of a benchmark that was converted to the `czsl` layout and lacks its original label files.

    Raises:
        MissingInputError: If `root` has no `czsl` metadata either. The message names the `missing` label file.
    """
    if not (files := search(root, METADATA, depth=1)):
        raise MissingInputError(f"{root}: there is no {missing}. See `orch data get {benchmark}`.")
    manifest = read_common_layout(root, files[0])
    objs = tuple("blond" if name == "blonde" else name for name in manifest.labels.objs)
    return replace(manifest, benchmark=benchmark, labels=replace(manifest.labels, objs=objs))
