"""Keeping a plug-in's results repeatable: finding the networks that it holds, and seeding its random numbers."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch within the block, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for seed_with in (random.seed, np.random.seed, torch.manual_seed):
                seed_with(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
