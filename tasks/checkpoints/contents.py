"""Inspecting a model's files without torch, and without running any code that the files refer to."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tasks.checkpoints.torch_file import StoredTensor, UnreadableError, read_saved
from tasks.errors import WeightsError, first_line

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


def stored_state(path: Path) -> dict[str, Any]:
    """Return a checkpoint's state dict, whether it is all of the file or sits beside training state. No tensor is read.

    Raises:
        WeightsError: If the file is damaged, or has no state dict.
    """
    try:
        stored = read_saved(path).content
    except UnreadableError as error:
        raise WeightsError(str(error)) from error
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping):
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`. If it is a whole pickled "
            "model that you trust, load it yourself and save its state dict"
        )
    return {_WRAPPERS.sub("", str(key)): value for key, value in stored.items()}


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor of `stored_state`, by name."""
    return {name: value.shape for name, value in stored_state(path).items() if isinstance(value, StoredTensor)}
