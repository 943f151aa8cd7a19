"""Asking the `datasets` library which files make up each split of a Hugging Face dataset, and what its classes are.

The library takes seconds to import, so each function imports it only when it is called.
"""

import glob
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tasks.datasets.layout import walk
from tasks.datasets.table_files import TableFile, is_table, split_named, table_at
from tasks.datasets.table_records import ClassNames
from tasks.errors import InputError, MissingInputError, first_line, suggest

CARD = "README.md"

# The keys of a card's configuration that are followed, or that cannot change a label. Separators are detected.
_FOLLOWED = {"data_files", "data_dir", "default", "metadata_filenames", "features"}
_HARMLESS = {"sep", "delimiter", "description", "version", "drop_labels", "batch_size", "encoding"}
_LEAVES_FOLDER = re.compile(r"^/|:|(^|/)\.\.(/|$)")


@dataclass(frozen=True)
class Subset:
    """One configuration of a dataset. A dataset whose card lists none has one all the same.

    Attributes:
        folder: The dataset's folder.
        name: The configuration's name, if the card lists any.
        all_names: The names of all the card's configurations, if there are several.
        data_dir: The folder of its files, relative to `folder`.
        patterns: The patterns of each split's files, if the card gives them.
        metadata_names: The names of the tables that label a folder of images, if the card gives them.
        classes: The class names that the card gives.
    """

    folder: Path
    name: str | None
    all_names: Sequence[str]
    data_dir: str
    patterns: Mapping[str, Sequence[str]]
    metadata_names: Sequence[str]
    classes: ClassNames

    @classmethod
    def of(cls, folder: Path, name: str | None) -> Self:
        """Return the named configuration of the dataset in `folder`, or its default one.

        Raises:
            InputError: If there is no such configuration, or the card asks for something that cannot be followed.
        """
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
        data_dir = str(config.get("data_dir") or "")
        for pattern in filter(_LEAVES_FOLDER.search, (data_dir, *(p for globs in patterns.values() for p in globs))):
            raise InputError(f"{folder / CARD}: it names {pattern!r}, which lies outside the dataset. Copy that in.")
        info = infos.get(name or "default") or (next(iter(infos.values())) if len(infos) == 1 >= len(configs) else None)
        features = config.get("features") or (info and info.features) or {}
        classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
        listed = config.get("metadata_filenames") or ()
        metadata_names = [listed] if isinstance(listed, str) else listed
        return cls(folder, name, list(configs) if len(configs) > 1 else [], data_dir, patterns, metadata_names, classes)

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


def is_saved_to_disk(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote a folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def saved_tables(folder: Path) -> list[TableFile]:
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
