"""Identifying a plug-in encoder, named as `encoder: module:Class`, by its code and the files that its options name."""

import os
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, ValidationInfo, field_validator

from tasks.checkpoints.guard import written_files
from tasks.encoders.base import EncoderSpec, Lookup, Traits, Weights
from tasks.errors import InputError, suggest
from tasks.images.decoding import SUFFIXES
from tasks.plugins import describe, users_files
from tasks.spec import expand, locate, typed
from tasks.study.choices import GEOMETRIES

CODE = "code/"  # how the keys of its modules start, among a plug-in's files
_MOST_FILES = 1000  # a folder with more files than this is taken to be a dataset rather than a model


class PluginSpec(EncoderSpec):
    """A user's encoder class, which is instantiated as `Class(device, **options)`.

    Attributes:
        options: The class's keyword arguments. If an option names a file or a folder, the content is hashed into the
            model's identity.
        unhashed: The options whose folders are not hashed, because the class downloads or writes into them.
    """

    module = "tasks.encoders.models.plugin"
    fix = "The manual's page on encoders gives the protocol."
    runs_own_code = True

    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    unhashed: list[str] = ["cache_dir"]  # noqa: RUF012
    _folder: Path = PrivateAttr()
    _home: Path = PrivateAttr()  # where the sweep's relative paths start

    @field_validator("options")
    @classmethod
    def _type_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        def value(given: Any) -> Any:
            if not isinstance(given, str) or not given.strip():
                return given
            return locate(given, info) if os.path.isfile(locate(given, info)) else expand(given)  # noqa: PTH113

        return {name: value(typed(given)) for name, given in options.items()}

    def model_post_init(self, context: Any) -> None:
        self._folder = (context or {}).get("code", Path.cwd())
        self._home = (context or {}).get("folder", self._folder)

    @property
    def folder(self) -> Path:
        """The folder that holds the plug-in's module, unless the module is installed."""
        return self._folder

    def guess_traits(self) -> Traits:
        return Traits("euclidean", has_text=True)

    def concerns(self, weights: Weights, modules: Collection[str]) -> Iterator[str]:
        hashed = {os.path.realpath(path) for path in weights.files.values()}
        if unseen := [path for path in users_files(modules) if os.path.realpath(path) not in hashed]:
            yield (
                f"imports {unseen[0]} in a way that could not be foreseen, so the cache may miss an edit to it. "
                "Import it at the top of the plug-in, or pass --force after an edit."
            )
        for name in self.options:
            folders = [path.resolve() for path in self._paths_of(name)]
            if any(Path(file).is_relative_to(folder) for file in list(written_files()) for folder in folders):
                yield (
                    f"writes where its option `{name}` points, so it will count as a new model on every run. Add "
                    f"`unhashed: [{name}]` to its keys."
                )

    def _identify(self, lookup: Lookup) -> Weights:
        found = describe(self.encoder, self._folder)
        if not found.attributes.get("encode_images"):
            raise InputError(f"the plug-in {self.encoder} has no method `encode_images`. {self.fix}")
        if self.layers and not found.attributes.get("encode_layers"):
            raise InputError(f"the plug-in {self.encoder} needs a method `encode_layers` for `layers`. {self.fix}")
        if (geometry := found.attributes.get("geometry", "euclidean")) not in GEOMETRIES:
            raise InputError(
                f"the plug-in {self.encoder} has an unknown `geometry`. {suggest(str(geometry), GEOMETRIES)}"
            )
        files = {CODE + name: path for name, path in found.files.items()}
        files |= {_option_file(name, path): path for name, path in self.options.items() if isinstance(path, Path)}
        within, warnings = self._files_within_options()
        digests = {name: lookup.digest(path) for name, path in (files | within).items()}
        options = {name: value for name, value in self.options.items() if not isinstance(value, Path)}
        # A folder is identified by its content and not by its path, so that it can be moved.
        options = {name: value for name, value in options.items() if not self._folder_of_option(name, within)}
        revision = ", ".join(f"{Path(name).name} sha256:{digest}" for name, digest in digests.items())
        traits = Traits(geometry, has_text=bool(found.attributes.get("encode_texts")))
        identity = {"files": digests, "options": options}
        return Weights(identity, revision, traits, files | within, warnings)

    def _files_within_options(self) -> tuple[dict[str, Path], list[str]]:
        """Return the files that the options name indirectly, and warnings about folders that are too large to hash.

        These are the files inside the options' folders, and the files named in the options' lists and mappings.
        """
        files, warnings = dict[str, Path](), []
        for name in self.options:
            for number, path in enumerate(self._paths_of(name)):
                if not path.is_dir():
                    files[f"listed/{name.encode().hex()}/{number}"] = path
                elif (found := _files_in(path)) is not None:
                    files |= {_option_folder(name, number) + inner: file for inner, file in found.items()}
                else:
                    warnings.append(
                        f"the option `{name}` of {self.encoder} names {path}, which has over {_MOST_FILES:,} files. "
                        "They are not hashed, so the model is loaded on every run to see whether it has changed. If "
                        f"its vectors do not depend on them, add `unhashed: [{name}]`."
                    )
        return files, warnings

    def _paths_of(self, name: str) -> list[Path]:
        """Return the files and folders that an option names.

        Paths are tried relative to the sweep's folder, and then to the plug-in's folder, as `orch predict` needs.
        """
        value = None if name in self.unhashed else self.options[name]
        return list(_named_paths(value, self._home)) or list(_named_paths(value, self._folder))

    def _folder_of_option(self, name: str, files: Mapping[str, Path]) -> str | None:
        """Return the path at which `files` has the folder that an option names, or None if it names no folder.

        A value without a `/` is treated as a plain word, and also gives None.
        """
        if isinstance(value := self.options[name], str) and "/" in value:
            for key, path in files.items():
                if (inner := key.removeprefix(_option_folder(name, 0))) != key:
                    folder = path.parents[inner.count("/")]
                    return value if folder == Path(value) else str(folder)
        return None

    def arguments(self, weights: Weights) -> tuple[Path, dict[str, Any]]:
        """Return the folder to import the class from, and its options, with their paths as on this machine."""
        module = CODE + self.encoder.partition(":")[0].replace(".", "/")
        name = next(name for name in weights.files if name in (f"{module}.py", f"{module}/__init__.py"))
        paths = {n: weights.files[_option_file(n, path)] for n, path in self.options.items() if isinstance(path, Path)}
        folders = {n: folder for n in self.options if (folder := self._folder_of_option(n, weights.files))}
        return weights.files[name].parents[name.count("/") - 1], self.options | paths | folders


def _option_file(name: str, path: Path) -> str:
    return f"options/{name.encode().hex()}{path.suffix}"


def _option_folder(name: str, number: int) -> str:
    return f"folders/{name.encode().hex()}/{number}/"


def _named_paths(value: Any, home: Path) -> Iterator[Path]:
    """Yield the existing files and folders that the strings in an option's value name, relative to `home`."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _named_paths(part, home)
    elif isinstance(value, str) and value.strip():
        path = home / os.path.expanduser(value)  # noqa: PTH111 - Path's own raises for an unknown user
        if os.path.isfile(path):  # noqa: PTH113
            yield path
        # Skip a folder that contains the sweep: it contains the results too, so its content changes with every run.
        elif os.path.isdir(path) and not home.resolve().is_relative_to(path.resolve()):  # noqa: PTH112
            # A plain word, such as `images`, may match a folder's name by chance. A model's has more than images.
            names = next(os.walk(path), ("", [], []))[2]
            if "/" in value or any(not name.lower().endswith(SUFFIXES) and name[0] != "." for name in names):
                yield path


def _files_in(folder: Path) -> dict[str, Path] | None:
    """Return a folder's files by their relative paths, or None if there are more than `_MOST_FILES`.

    Hidden, empty and unreadable files are left out.
    """

    def walk() -> Iterator[Path]:
        for place, folders, names in os.walk(folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
            yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))

    if len(found := list(islice(walk(), _MOST_FILES + 1))) > _MOST_FILES:
        return None
    readable = (path for path in found if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size)
    return {path.relative_to(folder).as_posix(): path for path in readable}
