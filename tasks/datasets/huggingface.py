"""The `huggingface` format: a dataset as the Hugging Face Hub holds it, there or in a local folder.

The `datasets` library says which files make up each split, and what the classes are. It takes seconds to import, so
each function imports it only when it is called.
"""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tasks.account import Item, Use
from tasks.checkpoints.hub import commit_of, hub_refusal
from tasks.datasets.files import TableFile, find_tables, is_table, split_named, table_at, walk
from tasks.datasets.labels import Manifest
from tasks.datasets.sheet import Classes
from tasks.datasets.table import TablesSpec
from tasks.errors import InputError, MissingInputError, NotFetchedError, first_line, suggest
from tasks.spec import SweepPath

CARD = "README.md"

# The keys of a card's configuration that are followed, or that cannot change a label. Separators are detected.
_FOLLOWED = {"data_files", "data_dir", "default", "metadata_filenames", "features"}
_HARMLESS = {"sep", "delimiter", "description", "version", "drop_labels", "batch_size", "encoding"}
_LEAVES_FOLDER = re.compile(r"^/|:|(^|/)\.\.(/|$)")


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
        subset = Subset(self._snapshot([CARD], online=True), self.subset)
        wanted = [posixpath.join(subset.data_dir, each) for globs in subset.patterns.values() for each in globs]
        # Shards may hold their images, but any table may point to images that lie anywhere in the repository.
        for patterns in filter(None, (wanted, subset.data_dir and [posixpath.join(subset.data_dir, "*")])):
            folder = self._snapshot([*patterns, *(pattern.replace("**/", "") for pattern in patterns)], online=True)
            manifest = self.read() if subset.tables() else None
            if manifest and (manifest.packed or all(((self.images or folder) / f).exists() for f in manifest.files)):
                return
        self._snapshot(None, online=True)

    def read(self) -> Manifest:
        folder = self.path or self._snapshot([CARD], online=False)
        if not os.path.exists(folder):  # noqa: PTH110 - Path.exists raises on a name that is too long
            raise MissingInputError(f"{folder}: no such folder. Correct it; for the Hub, write `name: owner/name`.")
        marks = {name for name in ("dataset_dict.json", "state.json", "dataset_info.json") if (folder / name).is_file()}
        if folder.is_file() or "dataset_dict.json" in marks or len(marks) == 2:  # `save_to_disk` leaves those files
            if self.subset:
                raise InputError(f"{folder}: it has no subsets, so `subset` does nothing. Delete it.")
            return self.read_tables(folder, _saved_tables(folder) if marks else [table_at(folder)])
        subset = Subset(folder, self.subset)
        tables = subset.tables()
        chosen, others = (tables, subset.other_tables(tables)) if tables else find_tables(folder / subset.data_dir)
        manifest = self.read_tables(folder, chosen, others, subset.classes)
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


class Subset:
    """The named configuration of the dataset in `folder`, or its default one. A card that lists none has one anyway.

    Attributes:
        name: The configuration's name, if the card lists any.
        all_names: The names of all the card's configurations, if there are several.
        data_dir: The folder of its files, relative to `folder`.
        patterns: The patterns of each split's files, if the card gives them.
        metadata_names: The names of the tables that label a folder of images, if the card gives them.
        classes: The classes that the card gives some columns.

    Raises:
        InputError: If there is no such configuration, or the card asks for something that cannot be followed.
    """

    def __init__(self, folder: Path, name: str | None) -> None:
        from datasets.data_files import sanitize_patterns
        from datasets.info import DatasetInfosDict
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard, DatasetCardData

        try:
            card = DatasetCard.load(folder / CARD).data if (folder / CARD).is_file() else DatasetCardData()
            configs, infos = (kind.from_dataset_card_data(card) for kind in (MetadataConfigs, DatasetInfosDict))
            name = name or configs.get_default_config_name()
            config: dict[str, Any] = configs.get(name, {})
            patterns = sanitize_patterns(config["data_files"]) if config.get("data_files") else {}
        except Exception as error:  # the card's YAML and each of the library's checks raise errors of their own
            raise InputError(f"{folder / CARD}: cannot read its `configs` ({first_line(error)}).") from None
        if name not in configs and (configs or name not in (None, "default")):
            lack = f"it has no subset {name!r}" if name else "it has several subsets, so `subset` must name one"
            raise InputError(f"{folder}: {lack}. {suggest(name or '', configs) if configs else 'Delete `subset`.'}")
        if others := sorted(config.keys() - _FOLLOWED - _HARMLESS):
            raise InputError(
                f"{folder / CARD}: orch cannot follow its key `{others[0]}`. Load the dataset with the `datasets` "
                "library, call `save_to_disk`, and give that folder as the path."
            )
        self.folder, self.name, self.all_names = folder, name, list(configs) if len(configs) > 1 else []
        self.data_dir, self.patterns = str(config.get("data_dir") or ""), dict[str, Sequence[str]](patterns)
        for path in filter(_LEAVES_FOLDER.search, (self.data_dir, *(p for globs in patterns.values() for p in globs))):
            raise InputError(f"{folder / CARD}: it names {path!r}, which lies outside the dataset. Copy that in.")
        info = infos.get(name or "default") or (next(iter(infos.values())) if len(infos) == 1 >= len(configs) else None)
        self.classes = Classes(config.get("features") or (info and info.features) or {}, "features" not in config)
        listed = config.get("metadata_filenames") or ()
        self.metadata_names = [listed] if isinstance(listed, str) else listed

    def tables(self) -> list[TableFile]:
        """Return the tables of each split, or none if the library's rules find no table.

        Raises:
            MissingInputError: If some splits have tables and another has none, as after an interrupted download.
        """
        from datasets.data_files import get_data_patterns, resolve_pattern

        base, patterns, found = glob.escape(str(self.folder / self.data_dir)), self.patterns, dict[str, list[Path]]()
        with suppress(FileNotFoundError):
            patterns = patterns or get_data_patterns(base)
        for split, globs in patterns.items():
            found[split] = []
            for pattern in globs:
                with suppress(FileNotFoundError):
                    found[split] += [Path(file) for file in resolve_pattern(pattern, base) if is_table(Path(file).name)]
        names = self.metadata_names or ("metadata.csv", "metadata.jsonl", "metadata.parquet")
        if self.metadata_names or any(path.name in names for paths in found.values() for path in paths):
            found = {split: [path for path in paths if path.name in names] for split, paths in found.items()}
        if self.patterns and any(found.values()) and (lacking := [split for split in found if not found[split]]):
            raise MissingInputError(
                f"{self.folder}: its card lists the split {lacking[0]!r}, whose files are missing. Get them."
            )
        if not self.patterns and list(found) == ["train"] and not self.metadata_names:
            return []  # the library calls every file `train` if it finds no other split, whatever their names
        return [_table(path, split) for split, paths in found.items() for path in dict.fromkeys(paths)]

    def other_tables(self, tables: Sequence[TableFile]) -> list[TableFile]:
        """Return the tables beside these that the card does not account for, if it leaves the choice to the library."""
        if self.patterns or self.metadata_names or (self.all_names and not self.data_dir):
            return []
        base, chosen = self.folder / self.data_dir, {table.path for table in tables}
        files = (base.joinpath(*parts) for parts in walk(base) if is_table(parts[-1]))
        return [table_at(path, base) for path in files if path not in chosen]


def _saved_tables(folder: Path) -> list[TableFile]:
    """Return the Arrow files of each split in a folder that `save_to_disk` wrote."""
    from datasets import load_from_disk

    try:
        saved = load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # its JSON and Arrow readers each raise errors of their own
        raise InputError(f"{folder}: the `datasets` library cannot load it ({first_line(error)}).") from None
    splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    homes = {split: folder / split if splits is saved else folder for split in splits}
    names = ((split, Path(file["filename"]).name) for split, part in splits.items() for file in part.cache_files)
    return [_table(homes[split] / name, split) for split, name in names]


def _table(path: Path, split: str) -> TableFile:
    return TableFile(path, str(split).lower(), split_named(str(split)))
