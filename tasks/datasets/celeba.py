"""The `celeba` format, which reads the official CelebA release or the copy on Kaggle.

By default, an image's attribute is the person's sex, and its object is the hair colour.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import model_validator

from tasks.datasets.groups import decoded, reorganised
from tasks.datasets.layout import by_file_name, find_root, locate_images, search, under
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_CODES, Record, Records, build_manifest
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, suggest
from tasks.spec import Spec, SweepPath
from tasks.textfile import read_text

_ATTRIBUTES, _PARTITION, _IMAGES = "list_attr_celeba", "list_eval_partition", "img_align_celeba"
# The labels for yes and no in the usual columns. `dark` stands for any hair that is not blond.
_LABELS = {"male": ("male", "female"), "blond_hair": ("blond", "dark")}
_IMAGE_NAME = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
_TO_SPACES = str.maketrans(',;"', "   ")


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
    """CelebA in the folder `path`. Set `images` if the folder of images is somewhere unusual."""

    path: SweepPath
    images: SweepPath | None = None
    columns: CelebaColumns = CelebaColumns()

    def read(self) -> Manifest:
        root = find_root(self.path)
        attributes, partition = (_find_list(root, name) for name in (_ATTRIBUTES, _PARTITION))
        is_usual = (self.columns.attr.lower(), self.columns.obj.lower()) == tuple(_LABELS)
        if attributes is None and is_usual:
            return reorganised(root, "celeba", f"{_ATTRIBUTES}.txt or .csv")
        if attributes is None:
            raise MissingInputError(f"{root}: `columns` needs {_ATTRIBUTES}.txt or .csv. See `orch data get celeba`.")
        if partition is None:
            raise MissingInputError(f"{root}: there is no {_PARTITION}.txt or .csv. See `orch data get celeba`.")
        labelled, splits = list(_read_attributes(attributes, self.columns)), dict(_read_partition(partition))
        records = [Record(*entry, splits[entry[1]]) for entry in labelled if entry[1] in splits]
        unmatched = len(labelled) + len(splits) - 2 * len(records)
        note = (
            f"{root}: {counted(unmatched, 'image')} left out, being in only one of {attributes.name} and "
            f"{partition.name}."
        )
        manifest = build_manifest(partition, Records.of(records), root, [note] if unmatched else [])

        homes = [self.images] if self.images else search(root, _IMAGES) or [root / _IMAGES]
        layouts = [under(root, folder, manifest.images) for home in homes for folder in (home, home / _IMAGES)]
        layouts += [under(root, root / "images", manifest.images)]
        layouts += [by_file_name(root, home / "images", manifest.images) for home in (root, attributes.parent)]
        return replace(
            manifest, paths=locate_images(root, len(records), layouts), benchmark="celeba" if is_usual else None
        )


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
        attr, obj = (decoded(codes, values[column], file, place, heading) for heading, column, codes in readings)
        yield place, name, attr, obj


def _read_partition(file: Path) -> Iterator[tuple[str, str]]:
    started = False
    for place, values in _lines(file):
        if len(values) >= 2 and _IMAGE_NAME.search(values[-2]):
            started = True
            yield values[-2], decoded(SPLIT_CODES, values[-1], file, place, "partition")
        elif started:
            raise InputError(f"{file}, {place}: expected an image's name and its partition. Is it cut off?")
