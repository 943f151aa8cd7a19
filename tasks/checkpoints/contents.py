"""Inspecting a model's files without torch, and without running any code that the files refer to."""

import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tasks.errors import WeightsError, first_line
from tasks.textfile import is_web_page

Shapes = dict[str, tuple[int, ...]]

_LEGACY_HEADERS = 3  # in torch's old format, a magic number, a version and the system's details precede the object
_MOST_HEADER_BYTES = 100 << 20
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # distributed and compiled training put these before each name


def read_config(path: Path) -> dict[str, Any]:
    """Read a model's JSON configuration file.

    Raises:
        WeightsError: If the file is missing or damaged.
    """
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise WeightsError(f"{path.parent} is not a model's folder: it has no {path.name}") from None
    except (OSError, ValueError, TypeError) as error:
        raise WeightsError(f"cannot read {path}: {first_line(error)}") from error


def is_safetensors(path: Path) -> bool:
    """Return whether a file is in the safetensors format. The content decides, because files get renamed."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def state_dict_of(stored: Any, path: Path) -> dict[str, Any]:
    """Return the state dict of a loaded checkpoint, whether it is the whole checkpoint or sits beside training state.

    Raises:
        WeightsError: If the checkpoint has no state dict.
    """
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping):
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`. If it is a whole pickled "
            "model that you trust, load it yourself and save its state dict"
        )
    return {_WRAPPERS.sub("", str(key)): value for key, value in stored.items()}


def tensor_shapes(path: Path) -> Shapes:
    """Return the shape of each tensor in a checkpoint's state dict, by name. No tensor data is read.

    Raises:
        WeightsError: If the file is not a complete checkpoint that can be read safely.
    """
    try:
        with path.open("rb") as file:
            return _shapes(path, file)
    except WeightsError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is cut off, or something else"
        raise WeightsError(f"{path} cannot be read as a torch or safetensors checkpoint: {cause}") from error


def _shapes(path: Path, file: IO[bytes]) -> Shapes:
    start = file.read(64)
    if is_web_page(start) or start.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{path} is a web page or a Git LFS pointer, not the weights. Download the file itself")
    if is_safetensors(path):
        file.seek(8)
        header = json.loads(file.read(min(int.from_bytes(start[:8], "little"), _MOST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        return {name: tuple(entry["shape"]) for name, entry in state_dict_of(header, path).items()}
    file.seek(0)
    if not start.startswith(b"PK"):
        for _ in range(_LEGACY_HEADERS):
            _StructureReader(file).load()
        return _StructureReader(file).shapes(path)
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise WeightsError(f"{path} is a TorchScript archive, which holds code and is never loaded")
        with archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as member:
            return _StructureReader(member).shapes(path)


class _Placeholder:
    """A stand-in for any object in a pickle. It keeps its constructor's `arguments`, and ignores all other state."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore

    def shape(self) -> tuple[int, ...] | None:
        """Return the shape of the tensor that this stands for, or None if it is something else."""
        match self.arguments:
            case (_Placeholder() as tensor, *_):  # a parameter wraps its tensor
                return tensor.shape()
            case (None, int(), tuple() as size, tuple(), *_):  # storage, offset, size and strides
                return size
        return None


class _StructureReader(pickle.Unpickler):
    """An unpickler that imports nothing: every class and function that the file names becomes a placeholder."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else type(name, (_Placeholder,), {})

    def persistent_load(self, storage: Any) -> None:
        return None

    def shapes(self, path: Path) -> Shapes:
        state = state_dict_of(self.load(), path)
        shapes = {name: value.shape() for name, value in state.items() if isinstance(value, _Placeholder)}
        return {name: shape for name, shape in shapes.items() if shape is not None}
