"""The `waterbirds` format. An image's attribute is its background, and its object is the kind of bird."""

from collections.abc import Mapping
from dataclasses import replace

from tasks.datasets.groups import decoded, reorganised
from tasks.datasets.labels import NO_ATTR
from tasks.datasets.layout import by_file_name, find_root, locate_images, search, under
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_CODES, Record, Records, build_manifest
from tasks.datasets.sheet import SheetReader
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, first_few
from tasks.spec import SweepPath

_CODES: dict[str, Mapping[str, str]] = {
    "place": {"0": "land", "1": "water", "": NO_ATTR},
    "y": {"0": "landbird", "1": "waterbird"},
    "split": SPLIT_CODES,
}


class WaterbirdsSpec(DatasetSpec):
    """The Waterbirds dataset. `path` is its folder or its `metadata.csv`."""

    path: SweepPath

    def read(self) -> Manifest:
        root = find_root(self.path)
        files = [self.path] if self.path.is_file() else search(root, "metadata.csv") or search(root, "metadata*.csv*")
        if not files:
            return reorganised(root, "waterbirds", "metadata.csv")
        if len(files) > 1:
            raise InputError(
                f"{root}: it holds several tables. Give one as the path:{first_few(list(map(str, files)))}"
            )
        sheet = SheetReader(file := files[0], dict.fromkeys(["img_filename", *_CODES], ())).read()
        records = [
            Record(
                place,
                row[sheet.places["img_filename"]],
                *(decoded(codes, row[sheet.places[column]], file, place, column) for column, codes in _CODES.items()),
            )
            for place, row in sheet.rows
        ]
        manifest = build_manifest(file, Records.of(records), root)
        moved = [
            by_file_name(root, home / "images", manifest.images)
            for home in (root, file.parent, root.parent / "waterbirds")
        ]
        paths = locate_images(root, len(records), [under(root, file.parent, manifest.images), *moved])
        return replace(manifest, paths=paths, benchmark="waterbirds")
