"""Finding the source files that a plug-in depends on: all the user's own code, but no installed library."""

import ast
import hashlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

_NOT_THE_USERS = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent, Path(__file__).parents[1] / "orchestrator"]
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_DEPTH = 4


def code_folders(top: Path) -> Iterator[Path]:
    """Yield `top` and the folders under it that may hold the user's code.

    The search goes `_DEPTH` levels deep. It skips virtual environments and names that start with `.` or `__`.
    """
    for place, folders, _ in os.walk(top):
        deeper = len(Path(place).relative_to(top).parts) < _DEPTH
        folders[:] = sorted(
            name
            for name in folders
            if deeper and not name.startswith((".", "__")) and not os.path.exists(Path(place, name, "pyvenv.cfg"))  # noqa: PTH110
        )
        yield Path(place)


class SourceFinder:
    """A tracker of the source files that importing a plug-in uses.

    Create the finder before importing the plug-in from `folder`, and call `files` afterwards.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._loaded_before, self._executed = folder, set(sys.modules), set[str]()
        sys.addaudithook(self._record_exec)

    def files(self, defining_modules: Sequence[str]) -> dict[str, str]:
        """Return the path of each of the plug-in's source files, by the relative path at which a copy belongs.

        The `defining_modules` of the class and of its bases are included even if they are installed.
        """
        files, further = {}, {}
        for name, module in sorted(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(path, str) or not path.endswith(".py") or name == "__main__":
                continue
            relative = name.replace(".", "/") + ("/__init__.py" if path.endswith("__init__.py") else ".py")
            if name in defining_modules or (
                Path(path) == self._folder / relative and not name.startswith(("tasks", "orchestrator"))
            ):
                files[relative] = path
            elif name not in self._loaded_before and _is_users(Path(path)):
                further[self._name_of(Path(path), relative)] = path
        known = {os.path.realpath(path) for path in (files | further).values()}
        unread = [Path(path) for path in (*(files | further).values(), *sorted(self._executed))]
        read = set()
        while unread:
            if (real := os.path.realpath(path := unread.pop())) not in read and _is_users(path):
                read.add(real)
                unread += self._imported_by(path)
                if real not in known:
                    outside = f"outside/{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}/{path.name}"
                    further[self._name_of(path, outside)] = str(path)
        return further | files

    def _record_exec(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record each executed file. This audit hook catches files run by path, which `sys.modules` may not list."""
        if event == "exec":
            self._executed.add(getattr(arguments[0], "co_filename", ""))

    def _name_of(self, path: Path, otherwise: str) -> str:
        """Return `path` relative to the plug-in's folder, or `otherwise` if it lies outside that folder."""
        plain = Path(os.path.normpath(path))
        return plain.relative_to(self._folder).as_posix() if plain.is_relative_to(self._folder) else otherwise

    def _imported_by(self, file: Path) -> Iterator[Path]:
        """Yield the files that the import statements in `file` may refer to.

        The source is parsed because imports inside functions have not run yet.
        """
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (SyntaxError, ValueError):
            return
        for node in nodes:
            if isinstance(node, ast.Import):
                names, level = [alias.name for alias in node.names], 0
            elif isinstance(node, ast.ImportFrom):
                names, level = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names], node.level
            else:
                continue
            for parts in (name.split(".") for name in names):
                for root in file.parents[level - 1 : level] if level else self._roots_of(parts[0]):
                    for stem in (root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
                        yield from filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py"))

    def _roots_of(self, package: str) -> Sequence[Path]:
        """Return the folders that may contain a top-level package.

        If the package is not found, return all nearby folders, as the plug-in may add one to the import path later.
        """
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            return []
        if spec is None:
            return self._nearby
        return [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]]

    @cached_property
    def _nearby(self) -> list[Path]:
        return list(code_folders(self._folder))


def users_files(modules: Iterable[str]) -> list[Path]:
    """Return the source files of the named, already imported modules that are the user's own code."""
    public = (name for name in sorted(modules) if not name.startswith("_"))  # torch generates private modules
    files = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in public)
    return [Path(file) for file in files if isinstance(file, str) and _is_users(Path(file))]


def _is_users(path: Path) -> bool:
    """Return whether `path` is a Python file that is not part of Python, of an installed library or of orch."""
    if path.suffix != ".py" or not path.is_absolute() or _LIBRARY_FOLDERS & set(path.parts):
        return False
    return path.is_file() and not any(map(path.is_relative_to, _NOT_THE_USERS))
