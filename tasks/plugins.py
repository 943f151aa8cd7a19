"""Inspecting and loading plug-ins: users' own classes, named as `module:Class`.

A plug-in's module lies beside the sweep file, or is installed. The module may import torch, which planning must not do,
so `describe` inspects the class in a process of its own.
"""

import ast
import atexit
import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tasks.errors import InputError, PluginError, nearest, suggest
from tasks.isolation import Isolated

_NOT_THE_USERS = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent, Path(__file__).parents[1] / "orchestrator"]
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_DEPTH = 4
_REFERENCE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_added_folders: list[str] = []  # the plug-ins' folders that this process has put on its import path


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


def _source_files(folder: Path, defining: Sequence[str], before: set[str], executed: set[str]) -> dict[str, str]:
    """Return the path of each source file of an imported plug-in, by the relative path at which a copy belongs.

    The modules `defining` the class and its bases are included even if they are installed. `before` has the modules
    that were loaded before the import, and `executed` the files that it ran, which `sys.modules` may not list.
    """

    def name_of(path: Path, otherwise: str) -> str:
        plain = Path(os.path.normpath(path))
        return plain.relative_to(folder).as_posix() if plain.is_relative_to(folder) else otherwise

    files, further = {}, {}
    for name, module in sorted(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(path, str) or not path.endswith(".py"):
            continue
        relative = name.replace(".", "/") + ("/__init__.py" if path.endswith("__init__.py") else ".py")
        if name in defining or (Path(path) == folder / relative and not name.startswith(("tasks", "orchestrator"))):
            files[relative] = path
        elif name not in before and _is_users(Path(path)):
            further[name_of(Path(path), relative)] = path
    known = {os.path.realpath(path) for path in (files | further).values()}
    read, unread = set(), [Path(path) for path in (*(files | further).values(), *sorted(executed))]
    while unread:
        if (real := os.path.realpath(path := unread.pop())) not in read and _is_users(path):
            read.add(real)
            unread += _imported_by(path, folder)
            if real not in known:
                outside = f"outside/{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}/{path.name}"
                further[name_of(path, outside)] = str(path)
    return further | files


def _imported_by(file: Path, folder: Path) -> Iterator[Path]:
    """Yield the files that the import statements in `file`, of the plug-in in `folder`, may refer to.

    The source is parsed because imports inside functions have not run yet.
    """
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for parts in (f"{package}.{alias.name}".lstrip(".").split(".") for alias in node.names):
                for root in file.parents[level - 1 : level] if level else _roots_of(parts[0], folder):
                    for stem in (root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
                        yield from filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py"))


@cache
def _roots_of(package: str, folder: Path) -> Sequence[Path]:
    """Return the folders that may contain a top-level package.

    If the package is not found, return all near `folder`, as the plug-in may add one to the import path later.
    """
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return list(code_folders(folder))
    return [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]]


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


class Description(NamedTuple):
    """The attributes and source files of a plug-in class, found without instantiating it.

    Attributes:
        attributes: The public attributes of the class. Strings, numbers and None are kept; any other value is `True`.
        files: The source files that define the class, keyed by their paths relative to the import path. They are its
            module, the modules of its bases other than orch's, and all the user's own code that those import.
        keywords: For each keyword argument of the class, whether it must be given. `**` stands for any other.
    """

    attributes: dict[str, Any]
    files: dict[str, Path]
    keywords: dict[str, bool]


@dataclass(frozen=True)
class Code:
    """A plug-in's `module:Class` reference and its source files' content, small enough to send with a Ray task.

    `folder` is the place on the import path at which its module was found. `keywords` are as in a `Description`.
    """

    reference: str
    files: dict[str, bytes]
    folder: Path = Path()
    keywords: Mapping[str, bool] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    def require_options(self, options: Collection[str]) -> None:
        """Raise an `InputError` unless the class can be made with options of these names."""
        for name in () if "**" in self.keywords else options:
            if name not in self.keywords:
                hint = suggest(name, self.keywords) if self.keywords else "It takes none."
                raise InputError(f"the plug-in {self.reference} has no option {name!r}. {hint}")
        for name, is_required in self.keywords.items():
            if is_required and name not in options:
                raise InputError(f"the plug-in {self.reference} needs the option {name!r}. Give it under `methods`.")


@contextmanager
def installed(codes: Sequence[Code]) -> Iterator[None]:
    """Make each plug-in's reference resolve to the given source code inside the block.

    The plug-ins' modules are unloaded afterwards, so that later work in this process cannot pick up a stale version.
    """
    if not codes:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="orch-") as folder:
        for name, content in (file for code in codes for file in code.files.items()):
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        for name in module_names(file for code in codes for file in code.files):
            sys.modules.pop(name, None)
        try:
            for code in codes:
                import_class(code.reference, Path(folder))
            yield
        finally:
            sys.path[:] = [place for place in sys.path if not str(place).startswith(folder)]
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
                    del sys.modules[name]


def module_names(files: Iterable[str]) -> list[str]:
    """Return the names of the modules in source files, whose paths are relative to the import path."""
    return [file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files]


def as_reference(text: str) -> str | None:
    """Return `text` as a `module:Class` reference, or None if it is not one. The module may be given as a path."""
    reference = text.strip().replace(".py:", ":").removeprefix("./").replace("/", ".")
    return reference if _REFERENCE.fullmatch(reference) else None


def read_code(reference: str, folder: Path, needs: Sequence[Sequence[str]]) -> Code:
    """Return the source code of a plug-in, after checking that its class has the required methods.

    Each item of `needs` lists alternative method names, of which the class must have at least one.

    Raises:
        InputError: If the class cannot be imported, or lacks a required method.
    """
    found = describe(reference, folder)
    for names in needs:
        if not any(map(found.attributes.get, names)):
            lacking = "` or `".join(names)
            raise InputError(f"the plug-in {reference} has no method `{lacking}`. See 'Adding a method' in the manual.")
    module = reference.partition(":")[0].replace(".", "/")
    homes = (
        path.parents[name.count("/")]
        for name, path in found.files.items()
        if name.startswith((f"{module}.", f"{module}/"))
    )
    files = {name: path.read_bytes() for name, path in found.files.items()}
    return Code(reference, files, next(homes, folder), found.keywords)


def import_class(reference: str, folder: Path) -> type:
    """Import and return a plug-in class.

    `folder` goes on the import path after every installed package, so that it hides none, and before the folders of
    any earlier plug-ins.
    """
    module_name, _, name = reference.partition(":")
    if str(folder) not in sys.path or str(folder) in _added_folders:
        earlier = [place for place in sys.path if place in _added_folders and place != str(folder)]
        _added_folders.append(str(folder))
        sys.path[:] = [*(place for place in sys.path if place not in _added_folders), str(folder), *earlier]
    importlib.invalidate_caches()
    # Cached bytecode would hide an edit that keeps the file's length and is made within the same second.
    sys.dont_write_bytecode = True
    module = importlib.import_module(module_name)
    if not isinstance(found := getattr(module, name, None), type):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise InputError(f"{module.__file__ or module_name} has no class {name!r}. {nearest(name, classes)}".strip())
    return found


def describe(reference: str, folder: Path) -> Description:
    """Import a plug-in class in a process of its own, and return its attributes and source files.

    Raises:
        InputError: If the class cannot be imported.
    """
    with closing(Isolated(importlib.import_module, [__name__])) as process:
        try:
            found: Description | str = process.call(_examine.__name__, reference, folder)
        except PluginError as error:
            found = str(error)
    if isinstance(found, str):
        raise InputError(f"cannot import the plug-in {reference}: {found}")
    return found


def _examine(reference: str, folder: Path) -> Description | str:
    """Import a plug-in in this process, and return its description, or the reason why it cannot be imported."""
    before, executed = set(sys.modules), set[str]()
    sys.addaudithook(lambda event, args: executed.add(getattr(args[0], "co_filename", "")) if event == "exec" else None)
    try:
        found = import_class(reference, folder)
    except InputError as error:
        return str(error)
    except BaseException as error:  # a user's module may raise anything, or exit
        if isinstance(error, ModuleNotFoundError) and error.name == re.split(r"[.:]", reference)[0]:
            return f"there is no {error.name}.py in {folder}, and no such package is installed."
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{each.filename}, line {each.lineno}: " for each in frames if each.filename.startswith(str(folder))]
        return f"{''.join(places[-1:])}{error!r}"
    values = {name: getattr(found, name, None) for name in dir(found) if not name.startswith("_")}
    attributes = {name: _plain(value) for name, value in values.items()}
    bases = [base.__module__ for base in found.__mro__ if not base.__module__.startswith(("torch.", "tasks."))]
    keywords = {"**": False}
    with suppress(ValueError):  # a class of compiled code may not tell its signature
        keywords = {
            "**" if each.kind is each.VAR_KEYWORD else name: each.default is each.empty and each.kind < each.VAR_KEYWORD
            for name, each in inspect.signature(found).parameters.items()
            if each.kind is not each.VAR_POSITIONAL
        }
    files = _source_files(folder, [reference.partition(":")[0], *bases], before, executed)
    atexit._run_exitfuncs()  # a library may have run code from a temporary file, which this deletes
    return Description(attributes, {name: Path(path) for name, path in files.items() if Path(path).is_file()}, keywords)


def _plain(value: Any) -> Any:
    """Return a string, a number or None without any class of the plug-in's, such as an enum's. All else is `True`."""
    return json.loads(json.dumps(value)) if isinstance(value, str | int | float | None) else True
