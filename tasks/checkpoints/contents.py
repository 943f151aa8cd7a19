"""Inspecting a model's files without torch, and without running any code that the files refer to."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tasks.account import Item, Use
from tasks.checkpoints.torch_file import StoredTensor, UnreadableError, read_saved
from tasks.errors import WeightsError, first_line

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")
ADAPTER_REFUSAL = (
    "has an adapter, which orch does not apply to the weights. Merge it with peft's `merge_and_unload` and save the "
    "result in a folder of its own; or, for the base model, move the adapter away"
)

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


def stored_state(path: Path) -> tuple[dict[str, StoredTensor], list[Item]]:
    """Find a checkpoint's state dict, whether it is all of the file or sits beside training state. No tensor is read.

    Returns:
        The state dict, and an item for each other one beside it, such as a moving average of the weights.

    Raises:
        WeightsError: If the file is damaged, or has no state dict.
    """
    try:
        stored, others = read_saved(path).content, []
    except UnreadableError as error:
        raise WeightsError(str(error)) from error
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            others += [name for name, value in stored.items() if name != key and _is_state(value)]
            stored = stored[key]
    if not _is_state(stored):
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`. If it is a whole pickled "
            "model that you trust, load it yourself and save its state dict"
        )
    account = [Item("state dict", str(name), Use.UNUSED, f"in {path.name}") for name in others]
    return {_WRAPPERS.sub("", str(key)): value for key, value in stored.items()}, account


def account_of_weights(folder: Path, read: Collection[Path]) -> list[Item]:
    """Return an item for each file of weights in a model's folder, of which only some are `read`."""
    files = sorted(file for file in folder.iterdir() if file.suffix in WEIGHTS_SUFFIXES)
    return [Item("file", file.name, Use.USED if file in read else Use.UNUSED) for file in files]


def _is_state(value: object) -> bool:
    return isinstance(value, Mapping) and {type(each) for each in value.values()} == {StoredTensor}
