"""Accounting for the files that lie beside a model's weights."""

from collections.abc import Collection
from pathlib import Path

from tasks.account import Item, Use
from tasks.errors import WeightsError

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")


def refuse_adapter(place: object) -> WeightsError:
    """Return the error for an adapter, such as a LoRA, that lies beside a model's weights."""
    return WeightsError(
        f"{place} has an adapter, which orch does not apply to the weights. Merge it with peft's `merge_and_unload` "
        "and save the result in a folder of its own; or, for the base model, move the adapter away"
    )


def require_no_adapter(folder: Path) -> None:
    """Raise a `WeightsError` if a folder of weights also holds an adapter."""
    if (folder / ADAPTER_CONFIG).exists() or any(folder.glob("adapter_model.*")):
        raise refuse_adapter(folder)


def account_of_weights(folder: Path, read: Collection[Path]) -> list[Item]:
    """Return an item for each file of weights in a model's folder, of which only some are `read`."""
    files = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHTS)
    return [Item("file", file.name, Use.USED if file in read else Use.UNUSED) for file in files]
