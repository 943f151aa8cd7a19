"""Finding the torch modules inside a user's object, so that they can be put into evaluation mode."""

import inspect
from typing import Any

import torch

_MOST_DEPTH = 3


def networks_of(holder: Any, depth: int = _MOST_DEPTH) -> list[torch.nn.Module]:
    """Return the torch modules that an object is, or holds in its attributes, lists and mappings."""
    if isinstance(holder, torch.nn.Module):
        return [holder]
    if not depth or inspect.ismodule(holder) or inspect.isclass(holder):
        return []
    if isinstance(holder, list | tuple):
        parts = holder
    else:
        parts = list((holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values())
    return [network for part in parts for network in networks_of(part, depth - 1)]
