"""The `huggingface` format: a dataset as the Hugging Face Hub holds it, there or in a local folder."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tasks.account import Item, Use
from tasks.checkpoints.hub import commit_of, hub_refusal
from tasks.datasets.hub_layout import CARD, Subset, is_saved_to_disk, saved_tables
from tasks.datasets.manifest import Manifest
from tasks.datasets.table import TablesSpec
from tasks.datasets.table_files import find_tables
from tasks.errors import InputError, MissingInputError, NotFetchedError, first_line
from tasks.spec import SweepPath


class HuggingFaceSpec(TablesSpec):
    """Parquet shards with the images inside, folders of images with tables, or what `save_to_disk` wrote.

    No loading script is run.

    Attributes:
        path: A local folder.
        name: The dataset's name on the Hub, as `owner/name`.
        revision: A branch, tag or commit of the dataset on the Hub.
        subset: One of the configurations that the dataset's card lists, if it lists several.
    """

    is_slow_to_open = True

    path: SweepPath | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    revision: str | None = None
    subset: str | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.path is None) == (self.name is None):
            raise ValueError("give either `path`, for a local folder, or `name`, for a dataset on the Hub")
        if self.path and self.revision:
            raise ValueError("`revision` goes with `name` only. Delete it")
        return self

    def download(self) -> None:
        if not self.name:
            return
        subset = Subset.of(self._snapshot([CARD], online=True), self.subset)
        # Shards hold their images, but other tables point to images that may lie anywhere in the repository.
        if wanted := [posixpath.join(subset.data_dir, p) for globs in subset.patterns.values() for p in globs]:
            self._snapshot([*wanted, *(pattern.replace("**/", "") for pattern in wanted)], online=True)
            if any(table.path.suffix == ".parquet" for table in subset.tables()):
                return
        self._snapshot([posixpath.join(subset.data_dir, "*")] if subset.data_dir else None, online=True)

    def read(self) -> Manifest:
        folder = self.path or self._snapshot([CARD], online=False)
        if not os.path.exists(folder):  # noqa: PTH110 - Path.exists raises on a name that is too long
            raise MissingInputError(
                f"{folder}: no such folder. Correct the path; for the Hub, write `name: owner/name`."
            )
        if self.subset and (folder.is_file() or is_saved_to_disk(folder)):
            raise InputError(f"{folder}: it has no subsets, so `subset` does nothing. Delete it.")
        if folder.is_file():
            return self.read_lone_table(folder)
        if is_saved_to_disk(folder):
            return self.read_tables(folder, saved_tables(folder))
        subset = Subset.of(folder, self.subset)
        if tables := subset.tables():
            manifest = self.read_tables(folder, tables, subset.other_tables(tables), subset.classes)
        else:
            manifest = self.read_tables(folder, *find_tables(folder / subset.data_dir), subset.classes)
        account = [Item("subset", name, Use.USED if name == subset.name else Use.UNUSED) for name in subset.all_names]
        if self.name:
            account.append(Item("commit", commit_of(folder / CARD), Use.USED, self.name))
        return replace(manifest, account=[*manifest.account, *account])

    def _snapshot(self, patterns: Sequence[str] | None, *, online: bool) -> Path:
        """Return the dataset's folder in the Hub's local cache. If `online`, first get the files that match."""
        from huggingface_hub import snapshot_download

        options: dict[str, Any] = {"revision": self.revision, "allow_patterns": patterns}
        try:
            return Path(snapshot_download(str(self.name), repo_type="dataset", local_files_only=not online, **options))
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            cause = (hub_refusal(error) or first_line(error)) if online else "it has not been downloaded yet"
            raise (MissingInputError if online else NotFetchedError)(
                f"cannot get the dataset {self.name!r} from the Hugging Face Hub: {cause}."
            ) from None
