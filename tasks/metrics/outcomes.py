"""The outcomes file of an evaluation: arrays with a row for each test image, and each metric's bootstrap draws."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.metrics.bootstrap import Floats

OUTCOMES_VERSION = 1
DRAWS_PREFIX = "draws/"


def pack_outcomes(arrays: Mapping[str, NDArray[Any]], draws: Mapping[str, Floats]) -> bytes:
    """Return the content of an `.npz` file that holds the per-image `arrays` and the bootstrap `draws`."""
    named: dict[str, Any] = {DRAWS_PREFIX + metric: values.astype(np.float32) for metric, values in draws.items()}
    named.update(arrays)
    np.savez_compressed(file := io.BytesIO(), format_version=OUTCOMES_VERSION, **named)
    return file.getvalue()


def outcomes_name(content: bytes) -> str:
    """Return the name of an outcomes file, which is a hash of its content."""
    return f"{hashlib.sha256(content).hexdigest()[:24]}.npz"


def read_outcome(path: Path, name: str) -> NDArray[Any] | None:
    """Return the array `name` from an outcomes file, or None if the file or the array is missing or damaged."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return arrays[name]
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
