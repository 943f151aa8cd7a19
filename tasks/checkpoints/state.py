"""Reading a checkpoint's tensors safely, and loading all of them or none."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tasks.checkpoints.contents import stored_state
from tasks.checkpoints.torch_file import StoredTensor
from tasks.errors import WeightsError, counted, first_line

State = dict[str, Tensor]


class NoRandomWeights(TorchFunctionMode):
    """A context in which new networks leave their parameters undrawn. Drawing takes seconds, and loading replaces them.

    Unlike torch's `meta` device, this keeps the buffers that a network computes and a checkpoint lacks.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        is_drawing = getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_")
        return target if is_drawing and isinstance(target, nn.Parameter) else func(*args, **kwargs)


def read_state(path: Path) -> State:
    """Read a file's state dict. Anything else in the file, such as a training configuration, is ignored.

    Raises:
        WeightsError: If the file is damaged, or holds no state dict.
    """
    state = stored_state(path)
    if others := [name for name, value in state.items() if not isinstance(value, StoredTensor)]:
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`: {others[0]} is no tensor"
        )
    try:
        return {name: value.load() for name, value in state.items()}
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise WeightsError(f"{path} is damaged ({first_line(error)})") from error


def load_exactly(module: nn.Module, state: State, path: Path, kind: str, device: torch.device) -> None:
    """Copy `state`, which was read from `path`, straight to `device`, and make it the weights of `module`.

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
    copies = {key: value.to(device, wanted[key].dtype, copy=True).contiguous() for key, value in state.items()}
    module.load_state_dict(copies, assign=True)
    module.to(device).eval()
