"""Finding the source files that a plug-in runs: all the user's own code, and none of an installed library."""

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
    """Yield `top` and the folders near it in which the user's code may lie. Environments do not count."""
    for place, folders, _ in os.walk(top):
        deeper = len(Path(place).relative_to(top).parts) < _DEPTH
        folders[:] = sorted(
            name
            for name in folders
            if deeper and not name.startswith((".", "__")) and not os.path.exists(Path(place, name, "pyvenv.cfg"))  # noqa: PTH110
        )
        yield Path(place)


class SourceFinder:
    """Make it before the plug-in is imported from `folder`, and ask it afterwards."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._loaded_before, self._executed = folder, set(sys.modules), set[str]()
        sys.addaudithook(self._note)

    def files(self, own: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        """Return each file by a relative path that suits a copy of it; and the names of those that 0.1.0 overlooked.

        The modules `own` define the class or its bases, and count even if they are installed.
        """
        files, further = {}, {}
        for name, module in sorted(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(path, str) or not path.endswith(".py") or name == "__main__":
                continue
            relative = name.replace(".", "/") + ("/__init__.py" if path.endswith("__init__.py") else ".py")
            if name in own or (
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
        return further | files, sorted(further.keys() - files.keys())

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Keep the files that are run by their path, which need not be among the modules."""
        if event == "exec":
            self._executed.add(getattr(arguments[0], "co_filename", ""))

    def _name_of(self, path: Path, otherwise: str) -> str:
        plain = Path(os.path.normpath(path))
        return plain.relative_to(self._folder).as_posix() if plain.is_relative_to(self._folder) else otherwise

    def _imported_by(self, file: Path) -> Iterator[Path]:
        """Yield the files that a file's import statements may mean. Those inside functions have not run yet."""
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
        """Return where a top-level package lies. One that is not found may be put on the import path later."""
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
    """Return the files of those of some imported modules that are the user's own code."""
    public = (name for name in sorted(modules) if not name.startswith("_"))  # torch generates private ones
    files = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in public)
    return [Path(file) for file in files if isinstance(file, str) and _is_users(Path(file))]


def _is_users(path: Path) -> bool:
    """Whether a path is a Python file that belongs to neither Python, an installed library, nor orch."""
    if path.suffix != ".py" or not path.is_absolute() or _LIBRARY_FOLDERS & set(path.parts):
        return False
    return path.is_file() and not any(map(path.is_relative_to, _NOT_THE_USERS))
