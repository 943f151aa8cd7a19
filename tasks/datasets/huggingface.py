"""The `huggingface` format: a dataset as the Hugging Face Hub holds it, there or in a local folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, model_validator

from tasks.checkpoints.hub import hub_refusal
from tasks.datasets.layout import walk
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_NAMES
from tasks.datasets.table import TablesSpec
from tasks.datasets.table_files import SUFFIXES, TableFile, find_tables, require_all_shards
from tasks.errors import InputError, MissingInputError, NotFetchedError, first_line, suggest
from tasks.spec import SweepPath
from tasks.textfile import read_text

_CARD = "README.md"


class HuggingFaceSpec(TablesSpec):
    """Parquet shards with the images inside, or folders of images with `metadata` tables. No loading script is run.

    Attributes:
        path: A local folder.
        name: The dataset's name on the Hub, as `owner/name`.
        revision: A branch, tag or commit of the dataset on the Hub.
        subset: One of the configurations that the dataset's card lists, if it lists several.
    """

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
        if self.name:
            self._hub_folder(online=True)

    def read(self) -> Manifest:
        folder = self.path or self._hub_folder(online=False)
        if os.path.isfile(folder):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            return self.read_tables(folder, [TableFile(folder)])
        if not os.path.isdir(folder):  # noqa: PTH112
            raise MissingInputError(
                f"{folder}: no such folder. Correct the path; for the Hub, write `name: owner/name`."
            )
        patterns, known = self._card_patterns(folder), {*SPLIT_NAMES, *map(str.lower, self.splits)}
        others = [split for split in patterns if split.lower() not in known and len(patterns) > 1 and not self.resplit]
        tables = _listed_tables(folder, {split: own for split, own in patterns.items() if split not in others})
        require_all_shards(tables := tables or find_tables(folder))
        manifest = self.read_tables(folder, tables)
        notes = [
            f"{folder}: its split {split!r} is left out. To use it, say what it is, as in `splits: {{{split}: test}}`."
            for split in others
        ]
        return replace(manifest, warnings=[*manifest.warnings, *notes])

    def _card_patterns(self, folder: Path) -> dict[str, list[str]]:
        """Return the patterns of each split's files, as the dataset's card gives them. It may give none."""
        try:
            configs = {config["config_name"]: config for config in _front_matter(folder / _CARD).get("configs", ())}
            usual = [name for name, config in configs.items() if config.get("default") or name == "default"]
            name = self.subset or next(iter(usual or (configs if len(configs) == 1 else ())), None)
            if name is None and not configs:
                return {}
            if name not in configs:
                lack = f"it has no subset {name!r}" if name else "it has several subsets, so `subset` must name one"
                raise InputError(f"{self.name or folder}: {lack}. {suggest(name or '', configs) if configs else ''}")
            return _patterns_by_split(configs[name])
        except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / _CARD}: cannot read its `configs` ({first_line(error)}).") from None

    def _hub_folder(self, *, online: bool) -> Path:
        """Return the dataset's folder in the Hub's local cache. If `online`, first get the files that it lacks."""
        from huggingface_hub import snapshot_download

        def get(patterns: Sequence[str] | None) -> Path:
            options: dict[str, Any] = {"revision": self.revision, "allow_patterns": patterns}
            try:
                return Path(
                    snapshot_download(str(self.name), repo_type="dataset", local_files_only=not online, **options)
                )
            except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
                cause = (hub_refusal(error) or first_line(error)) if online else "it has not been downloaded yet"
                raise (MissingInputError if online else NotFetchedError)(
                    f"cannot get the dataset {self.name!r} from the Hugging Face Hub: {cause}."
                ) from None

        if not online:
            return get([_CARD])
        wanted = [pattern for own in self._card_patterns(get([_CARD])).values() for pattern in own]
        # Shards hold their images, but other tables point to images that may lie anywhere in the repository.
        if wanted:
            folder = get(wanted)
            if any(table.path.suffix == ".parquet" for table in _listed_tables(folder, {"any": wanted})):
                return folder
        return get(None)


def _front_matter(card: Path) -> Any:
    """Return the YAML between the two lines of dashes at the top of a dataset's card, or an empty mapping."""
    before, *parts = f"\n{read_text(card).lstrip()}".split("\n---", 2) if card.is_file() else [""]
    return (yaml.safe_load(parts[0]) if len(parts) == 2 and not before else None) or {}


def _patterns_by_split(config: Any) -> dict[str, list[str]]:
    """Return the file patterns of one of a card's configurations, by split."""

    def listed(given: Any) -> list[Any]:
        return given if isinstance(given, list) else [given]

    patterns: dict[str, list[str]] = {}
    for entry in listed(config.get("data_files", [])):
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns.setdefault(str(split), []).extend(os.path.join(config.get("data_dir", ""), p) for p in listed(paths))  # noqa: PTH118
    return patterns


def _listed_tables(folder: Path, patterns: dict[str, list[str]]) -> list[TableFile]:
    """Return the tables in a folder that match the patterns of each split.

    Raises:
        MissingInputError: If some splits have tables and another has none, as after an interrupted download.
    """
    files = ["/".join(parts) for parts in walk(folder) if parts[-1].lower().endswith(SUFFIXES)] if patterns else []
    found = {split: [f for f in files if any(fnmatch(f, p) for p in own)] for split, own in patterns.items()}
    if any(found.values()) and (lacking := [split for split, own in found.items() if not own]):
        raise MissingInputError(
            f"{folder}: its card lists the split {lacking[0]!r}, whose files are missing. Get them."
        )
    return [TableFile(folder / file, split) for split, own in found.items() for file in own]
