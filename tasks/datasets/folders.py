"""The `folders` format: images in `attr_obj/` or `attr/obj/` folders, optionally under `train/`, `val/`, `test/`."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from tasks.datasets.manifest import Manifest
from tasks.datasets.published import walk
from tasks.datasets.records import RECORD, SPLIT_NAMES, build_manifest, text_table
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, first_few
from tasks.images.decoding import SUFFIXES
from tasks.spec import SweepPath

_SEPARATORS = ("+", "_", " ")

Parts = tuple[str, ...]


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
        if "train" in map(str.lower, tops) and (
            others := sorted(top for top in tops if top.lower() not in SPLIT_NAMES)
        ):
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
        misfits = {
            mark: [n for n in names if n.count(mark) != 1]
            for mark in ([self.separator] if self.separator else _SEPARATORS)
        }
        fitting = [mark for mark in misfits if not misfits[mark]]
        if not fitting or (len(fitting) > 1 and "+" not in fitting):
            raise InputError(
                f"{self.path}: it is unclear where the attribute ends in these folders' names. Each needs exactly one "
                "`_`, space or `+` to cut at; set `separator` to choose, or use `attr/obj/` folders:"
                + first_few(min(misfits.values(), key=len) or names)
            )
        return {(name,): (name.partition(fitting[0])[0], name.partition(fitting[0])[2]) for name in names}
