"""Learning from a trial run which of an image network's tokens are patches, and which of its weights it uses.

A *special token* stands for no patch, as a class token or a register does. A network concatenates those with the
patches, so its concatenations show where they are, whatever its parameters are called.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tasks.errors import WeightsError, first_line
from tasks.hardware.fallback import is_out_of_memory


class Layout(NamedTuple):
    """Where the patches are: between the special tokens `before` and `after` them, or all over a feature map."""

    before: int = 0
    after: int = 0
    channels_first: bool = False

    def patches(self, states: Tensor) -> Tensor:
        """Return the `(n, patches, width)` tokens of a sequence or of a feature map."""
        tokens = states.flatten(2).mT if self.channels_first else states.flatten(1, -2)
        return tokens[:, self.before : tokens.shape[1] - self.after]


class Trace(TorchFunctionMode):
    """The record of one run of a tower on two different images. `output` is what the tower returned.

    Raises:
        WeightsError: If the tower fails on these pixels.
    """

    def __init__(self, tower: nn.Module, pixels: Tensor, network: nn.Module | None = None) -> None:
        """Run the tower. Weights are known by their names in `network`, which is a part of it."""
        super().__init__()
        self._names = {id(weights): name for name, weights in (network or tower).named_parameters()}
        self._read: dict[int, None] = {}  # the ids of the weights, in the order of their first use
        self._read_before: dict[int, int] = {}  # by a tensor's id, how many weights had been read when it was computed
        self._layouts: dict[int, Layout] = {}  # by the length of a sequence
        self._first_parts: dict[int, int] = {}  # by that length, how many special tokens came first as one part
        self._height, self._width = pixels.shape[-2:]
        self._is_channels_last = any(getattr(module, "output_fmt", None) == "NHWC" for module in tower.modules())
        try:
            with torch.inference_mode(), self:
                self.output = tower(pixels.to(next(tower.parameters()).device))
        except (RuntimeError, ValueError, AssertionError, TypeError) as error:
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            cause = f"it fails on an input of {self._height} x {self._width} pixels ({first_line(error)})"
            raise WeightsError(f"{cause}. Check `preprocess`.") from error

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for given in (*args, *(kwargs or {}).values()):
            parts = given if isinstance(given, list | tuple) else [given]
            self._read |= dict.fromkeys(id(part) for part in parts if id(part) in self._names)
        self._read_before[id(result)] = len(self._read)
        if func in (torch.cat, torch.concat, torch.concatenate) and args and result.ndim == 3 and len(result) == 2:
            self._note_concatenation(args[0], result.shape[1])
        return result

    def layout(self, states: object) -> Layout | None:
        """Return the layout of some states of this run, or None unless their patches fill a grid like the image."""
        if not isinstance(states, Tensor) or states.ndim not in (3, 4) or len(states) != 2:
            return None
        if states.ndim == 4:
            is_first, is_last = self._is_grid(*states.shape[2:]), self._is_grid(*states.shape[1:3])
            # With as many channels as rows, both fit, and only timm's word on its network can decide.
            return (
                Layout(channels_first=is_first and not (is_last and self._is_channels_last))
                if is_first or is_last
                else None
            )
        layout = self._layouts.get(states.shape[1], Layout())
        count = states.shape[1] - layout.before - layout.after
        rows = round(math.sqrt(count * self._height / self._width))
        return layout if rows and count % rows == 0 and self._is_grid(rows, count // rows) else None

    def starts_with_class_token(self, states: object) -> bool:
        """Return whether some states of this run start with a special token that has no equals, as a class token."""
        return isinstance(states, Tensor) and states.ndim == 3 and self._first_parts.get(states.shape[1]) == 1

    def unused_by(self, tensor: Tensor) -> list[str]:
        """Return the names of the weights that had not been read when a tensor of this run was computed."""
        read = set(list(self._read)[: self._read_before.get(id(tensor))])
        return [name for key, name in self._names.items() if key not in read]

    def _is_grid(self, rows: int, columns: int) -> bool:
        """Return whether a grid has the image's proportions. Only an oblong one may be off by rounding."""
        rounding = 0 if self._height == self._width else max(self._height, self._width)
        return abs(rows * self._width - columns * self._height) <= rounding

    def _note_concatenation(self, parts: Sequence[Tensor], length: int) -> None:
        """If the parts are tokens, take the longest one that depends on the image for the patches."""
        lengths = [part.shape[1] if part.ndim == 3 else 0 for part in parts]
        varying = [place for place, part in enumerate(parts) if lengths[place] and not torch.equal(part[0], part[1])]
        if sum(lengths) == length > max(lengths) and varying and length not in self._layouts:
            place = max(reversed(varying), key=lengths.__getitem__)
            before = sum(lengths[:place])
            self._layouts[length] = Layout(before, sum(lengths[place + 1 :]))
            if before:  # a network may return its leading special tokens alone
                self._layouts.setdefault(before, Layout(before))
                self._first_parts = {length: lengths[0], before: lengths[0]} | self._first_parts
