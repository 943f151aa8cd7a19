"""Reading a checkpoint's tensors safely, and loading all of them or none."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tasks.checkpoints.torch_file import stored_state
from tasks.errors import WeightsError, counted, first_line

State = dict[str, Tensor]

# An image tower's position embeddings. open_clip's text tower has its own at the top level, where no dot precedes them.
_POSITIONS = re.compile(r"(?!.*text).*(\.pos(ition|itional)?_embed|relative_position)")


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
    try:
        return {name: value.load() for name, value in stored_state(path)[0].items()}
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise WeightsError(f"{path} is damaged ({first_line(error)})") from error


def load_exactly(module: nn.Module, state: State, path: Path, kind: str, device: torch.device) -> None:
    """Copy `state`, which was read from `path`, straight to `device`, and make it the weights of `module`.

    Raises:
        WeightsError: If any tensor is missing, unexpected or of the wrong shape. The message says that the file is not
            `kind`, which is a phrase such as "a MERU-format checkpoint".
    """
    wanted = module.state_dict()
    shapes = {key: (state[key].shape, value.shape) for key, value in wanted.items() if key in state}
    if misfit := describe_misfit(sorted(wanted.keys() - state.keys()), sorted(state.keys() - wanted.keys()), shapes):
        raise WeightsError(f"{path} is not {kind}: {misfit}")
    copies = {key: value.to(device, wanted[key].dtype, copy=True).contiguous() for key, value in state.items()}
    module.load_state_dict(copies, assign=True)
    module.to(device).eval()


def describe_misfit(missing: list[str], unexpected: list[str], shapes: Mapping[str, Sequence[torch.Size]]) -> str:
    """Say how a checkpoint differs from its network, if it does. `shapes` has the stored and the wanted shapes."""
    shapes = {key: (found, wanted) for key, (found, wanted) in shapes.items() if found != wanted}
    misshapen = [f"{key}, {tuple(found)} for {tuple(wanted)}" for key, (found, wanted) in shapes.items()]
    problems = {"missing": missing, "unexpected": unexpected, "of another shape": misshapen}
    text = "; ".join(
        f"{counted(len(keys), 'tensor')} {how}, such as {keys[0]}" for how, keys in problems.items() if keys
    )
    if missing or unexpected or not shapes or not all(map(_POSITIONS.match, shapes)):
        return text
    key, both = next(iter(shapes.items()))
    found, wanted = (math.isqrt(shape[:-1].numel()) for shape in both)  # the root leaves out the few special tokens
    grids = "" if "relative" in key else f", of {found} x {found} patches rather than {wanted} x {wanted}"
    return (
        f"{text}. Only the position embeddings differ, so it was trained at another image size{grids}. Name a model "
        "whose configuration has that `image_size`"
    )
