"""Reading a checkpoint's tensors safely, and loading all of them or none."""

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tasks.checkpoints.contents import is_safetensors, state_dict_of
from tasks.errors import WeightsError, counted, first_line

State = dict[str, Tensor]

_ALLOWING = threading.Lock()  # torch keeps one list of allowed classes for the whole process


def read_state(path: Path) -> State:
    """Read a file's state dict. Anything else in the file, such as a training configuration, is ignored.

    Raises:
        WeightsError: If the file is damaged, holds no state dict, or could only be read by running its code.
    """
    try:
        stored = load_file(path) if is_safetensors(path) else load_pickled(path)
    except Exception as error:  # each format raises errors of its own
        refused = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise WeightsError(
                f"{path} holds a {refused[1] or refused[2]}, which torch's safe loader refuses. Nothing of it was run. "
                "If you trust the file, load it yourself and save its state dict alone"
            ) from error
        raise WeightsError(f"{path} is damaged, or is no checkpoint ({first_line(error)})") from error
    state = state_dict_of(stored, path)
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`: {others[0]} is no tensor"
        )
    return state


def load_pickled(path: Path, allowed: Sequence[Any] = ()) -> Any:
    """Load a `torch.save` file with torch's safe loader, replacing each class that it refuses with a stand-in.

    The published MERU and HyCoCLIP files need this. Their optimizer state holds OmegaConf lists, each of which refers
    to the whole training configuration, so no fixed list of allowed classes would be enough. The `allowed` classes and
    functions are loaded as they are.
    """
    with _ALLOWING, torch.serialization.safe_globals(list(allowed)), path.open("rb") as file:
        if not zipfile.is_zipfile(file):  # torch cannot list the classes of a file in its format from before 1.6
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        mapped = path.suffix != ".safetensors"  # given a path, torch would judge the format by the name
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)


def _stand_in(name: str) -> type:
    """Make a class that does nothing, to take the place of the class or function with this full name."""
    return type(name, (_IgnoredMapping if name.lower().endswith("dict") else Ignored,), {"__module__": "pickled"})


class Ignored(list[Any]):
    """A stand-in that ignores its arguments and state. It is a list because the safe loader appends only to lists."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _IgnoredMapping:
    """A stand-in that makes a plain `OrderedDict`, because the safe loader sets items only in plain mappings."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def load_exactly(module: nn.Module, state: State, path: Path, kind: str) -> None:
    """Load `state`, which was read from `path`, into `module`.

    Raises:
        WeightsError: If any tensor is missing, unexpected or of the wrong shape. The message says that the file is not
            `kind`, which is a phrase such as "a MERU-format checkpoint".
    """
    wanted = module.state_dict()
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key}, {tuple(state[key].shape)} for {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    if found := [f"{counted(len(keys), 'tensor')} {how}, such as {keys[0]}" for how, keys in problems.items() if keys]:
        raise WeightsError(f"{path} is not {kind}: {'; '.join(found)}")
    module.load_state_dict(state)
