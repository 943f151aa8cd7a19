"""What a model's files hold, found without torch and without unpickling anything."""

import json
import pickletools
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from tasks.errors import WeightsError, first_line
from tasks.textfile import is_web_page

_LEGACY_PICKLES = 4  # a magic number, a version and the system's details, and then the object


def read_config(path: Path) -> dict[str, Any]:
    """A model's JSON configuration.

    Raises:
        WeightsError: If it is missing or damaged.
    """
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise WeightsError(f"{path.parent} is not a model's folder: it has no {path.name}") from None
    except (OSError, ValueError, TypeError) as error:
        raise WeightsError(f"cannot read {path}: {first_line(error)}") from error


def is_safetensors(path: Path) -> bool:
    """Judged by its content, as files get renamed."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def stored_names(path: Path) -> set[str]:
    """Every string in a checkpoint's structure, among them the names of its tensors.

    Raises:
        WeightsError: If the file is no whole checkpoint that can be read safely.
    """
    try:
        with path.open("rb") as file:
            return _names(path, file)
    except (OSError, ValueError, StopIteration, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is cut off, or something else"
        raise WeightsError(f"{path} cannot be read as a torch or safetensors checkpoint: {cause}") from error


def _names(path: Path, file: BinaryIO) -> set[str]:
    start = file.read(64)
    if is_web_page(start) or start.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{path} is a web page or a Git LFS pointer, not the weights. Download the file itself")
    if is_safetensors(path):
        file.seek(8)
        return set(json.loads(file.read(min(int.from_bytes(start[:8], "little"), 100 << 20))))
    file.seek(0)
    if not start.startswith(b"PK"):
        return {name for _ in range(_LEGACY_PICKLES) for name in _strings(file)}
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise WeightsError(f"{path} is a TorchScript archive, which holds code and is never loaded")
        return _strings(archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))


def _strings(pickle: BinaryIO | bytes) -> set[str]:
    return {value for _, value, _ in pickletools.genops(pickle) if isinstance(value, str)}
