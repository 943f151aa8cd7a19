"""The `table` format: a CSV, TSV or Parquet file with a row for each image."""

import codecs
import re
from typing import Annotated

from pydantic import AfterValidator

from tasks.datasets.base import Manifest
from tasks.datasets.holdout import HoldoutSpec
from tasks.datasets.records import SPLIT_NAMES, Record, build_manifest
from tasks.datasets.sheet import Sheet, SheetReader
from tasks.errors import InputError, nearest
from tasks.spec import Spec, SweepPath
from tasks.textfile import require_file

_HEADINGS = {
    "image": (
        "imagepath",
        "imagefile",
        "imagename",
        "images",
        "img",
        "imgpath",
        "path",
        "filepath",
        "file",
        "filename",
    ),
    "attr": ("attribute", "attributes", "attrs"),
    "obj": ("object", "objects", "objs"),
    "split": ("set", "splits", "subset", "partition"),
}


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


class Columns(Spec):
    """The headings of the table's columns, for those columns that do not have one of the usual headings."""

    image: str | None = None
    attr: str | None = None
    obj: str | None = None
    split: str | None = None


class TableSpec(HoldoutSpec):
    """A dataset whose labels are in the table at `path`.

    Image paths are relative to the folder `images`, which defaults to the folder that holds the table.
    """

    path: SweepPath
    images: SweepPath | None = None
    columns: Columns = Columns()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None

    def load(self) -> Manifest:
        require_file(self.path, "the labels table")
        given = self.columns.model_dump(exclude_none=True)
        sheet = SheetReader(self.path, _HEADINGS, given, ["split"], self.encoding).read()
        folder = self.images or self.path.parent
        records = [Record(place, *(row[column] for column in sheet.places.values())) for place, row in sheet.rows]
        if "split" in sheet.places:
            self.refuse_holdout_keys(self.path)
            return build_manifest(self.path, records, folder, sheet.warnings)
        self._refuse_unrecognised_split(sheet)
        return self.split_and_build(self.path, records, folder, sheet.warnings)

    def _refuse_unrecognised_split(self, sheet: Sheet) -> None:
        """Raise an `InputError` if a column looks like a split but has a heading that is not recognised.

        A generated split would otherwise replace the user's split. Setting `seed` asks for a generated split, and so
        skips this check.
        """
        if "seed" in self.model_fields_set:
            return
        for place, heading in enumerate(sheet.header):
            values = [row[place].lower() for _, row in sheet.rows]
            named_like_split = nearest("split", [heading.lower()]) or {"train", "test", "fold"} & set(
                re.split(r"[\W_]", heading.lower())
            )
            if place not in sheet.places.values() and (
                named_like_split or 2 * sum(v in SPLIT_NAMES for v in values) > len(values)
            ):
                raise InputError(
                    f"{self.path}: there is no column 'split', but {heading!r} looks like one. Name it in the sweep "
                    f"file with `columns: {{split: {heading}}}`, or set `seed: 0` to have the images split anew."
                )
