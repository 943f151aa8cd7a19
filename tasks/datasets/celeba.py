"""The `celeba` format, which reads the official CelebA release or the copy on Kaggle.

An image's attribute is the person's sex, and its object is the hair colour.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tasks.datasets.groups import decoded, reorganised
from tasks.datasets.layout import by_file_name, find_root, locate_images, search, under
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_CODES, Record, Records, build_manifest
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted
from tasks.spec import SweepPath
from tasks.textfile import read_text

_ATTRIBUTES, _PARTITION, _IMAGES = "list_attr_celeba", "list_eval_partition", "img_align_celeba"
# `dark` stands for any hair that is not blond. torchvision writes 0 for -1.
_CODES = {"Male": {"1": "male", "-1": "female", "0": "female"}, "Blond_Hair": {"1": "blond", "-1": "dark", "0": "dark"}}
_IMAGE_NAME = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
_TO_SPACES = str.maketrans(',;"', "   ")


class CelebaSpec(DatasetSpec):
    """CelebA in the folder `path`. Set `images` if the folder of images is somewhere unusual."""

    path: SweepPath
    images: SweepPath | None = None

    def read(self) -> Manifest:
        root = find_root(self.path)
        attributes, partition = (_find_list(root, name) for name in (_ATTRIBUTES, _PARTITION))
        if attributes is None:
            return reorganised(root, "celeba", f"{_ATTRIBUTES}.txt or .csv")
        if partition is None:
            raise MissingInputError(f"{root}: there is no {_PARTITION}.txt or .csv. See `orch data get celeba`.")
        labelled, splits = list(_read_attributes(attributes)), dict(_read_partition(partition))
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
        return replace(manifest, paths=locate_images(root, len(records), layouts), benchmark="celeba")


def _find_list(root: Path, name: str) -> Path | None:
    return next((files[0] for suffix in ("*.txt", "*.csv") if (files := search(root, name + suffix))), None)


def _lines(file: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location (such as `line 7`) and the values of each non-empty line.

    Copies of CelebA use different separators. No value contains a space, so every separator is treated as a space.
    """
    for number, line in enumerate(read_text(file).translate(_TO_SPACES).split("\n"), start=1):
        if values := line.split():
            yield f"line {number}", values


def _read_attributes(file: Path) -> Iterator[tuple[str, str, str, str]]:
    """Yield each image's location in the file, name, attribute and object.

    Columns are counted from the right, because the first column may have no heading.
    """
    lines, wanted = _lines(file), [name.lower() for name in _CODES]
    header = next((row for _, values in lines if set(row := [value.lower() for value in values]) >= set(wanted)), None)
    if header is None:
        raise InputError(f"{file}: no line has the headings {' and '.join(_CODES)}. Is it CelebA's list of attributes?")
    male, blond = (header.index(name) - len(header) for name in wanted)
    width = None
    for place, values in lines:
        width = width or len(values)
        name = next((value for value in values[:2] if _IMAGE_NAME.search(value)), None)
        if name is None or len(values) != width or not 0 <= width - len(header) <= 2:
            raise InputError(f"{file}, {place}: expected an image's name and a value for each heading. Is it cut off?")
        attr = decoded(_CODES["Male"], values[male], file, place, "Male")
        yield place, name, attr, decoded(_CODES["Blond_Hair"], values[blond], file, place, "Blond_Hair")


def _read_partition(file: Path) -> Iterator[tuple[str, str]]:
    started = False
    for place, values in _lines(file):
        if len(values) >= 2 and _IMAGE_NAME.search(values[-2]):
            started = True
            yield values[-2], decoded(SPLIT_CODES, values[-1], file, place, "partition")
        elif started:
            raise InputError(f"{file}, {place}: expected an image's name and its partition. Is it cut off?")
