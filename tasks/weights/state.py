"""Reading a checkpoint's tensors safely, and loading all of them or none."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tasks.errors import WeightsError, counted, first_line
from tasks.weights.contents import is_safetensors

State = dict[str, Tensor]

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of distributed and of compiled training


def read_state(path: Path) -> State:
    """A file's state dict, which may stand alone or beside training state.

    Raises:
        WeightsError: If the file is damaged, holds no state dict, or could only be read by running its code.
    """
    try:
        if is_safetensors(path):
            stored: Any = load_file(path)
        else:
            with path.open("rb") as file:  # given a path, torch would judge the format by the name
                mapped = zipfile.is_zipfile(file) and path.suffix != ".safetensors"
                file.seek(0)
                stored = torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # each format raises errors of its own
        refused = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise WeightsError(
                f"{path} holds a {refused[1] or refused[2]}, and torch's safe loader refuses that class. If you trust "
                "the file, load it yourself and save its state dict alone"
            ) from error
        raise WeightsError(f"{path} is damaged, or is no checkpoint ({first_line(error)})") from error
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise WeightsError(f"{path} holds no state dict, either alone or under `model` or `state_dict`")
    return {_WRAPPERS.sub("", str(key)): value for key, value in stored.items()}


def load_exactly(module: nn.Module, state: State, path: Path, kind: str) -> None:
    """Give `module` the weights of `state`, which came from `path`.

    Raises:
        WeightsError: Saying that the file is not `kind`, if any tensor is missing, left over or of another shape.
    """
    wanted = module.state_dict()
    misfits = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key}, {tuple(state[key].shape)} for {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    if found := [f"{counted(len(keys), 'tensor')} {how}, such as {keys[0]}" for how, keys in misfits.items() if keys]:
        raise WeightsError(f"{path} is not {kind}: {'; '.join(found)}")
    module.load_state_dict(state)
