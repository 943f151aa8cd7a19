"""Looking inside an image tower: which of its tokens are patches, and the vectors of its inner layers.

A *special token* stands for no patch, as a class token or a register does. A network concatenates those with the
patches, so its concatenations show where they are, whatever its parameters are called.

A layer's vector is the mean over the patch tokens that one block returns. Each token is first layer-normed, without a
scale or a shift.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from torch.overrides import TorchFunctionMode

from tasks.errors import WeightsError, counted, first_line
from tasks.hardware.devices import is_out_of_memory

# What the libraries call their list of blocks. A convolutional network's blocks are its stages.
_BLOCK_LISTS = ("layer", "layers", "blocks", "resblocks", "stages")
_PASS = threading.local()  # several threads may run one tower at once, so each collects its own vectors


@contextmanager
def blaming_preprocess(pixels: Tensor, *also: type[Exception]) -> Iterator[None]:
    """Turn a network's failure on `pixels` into a `WeightsError`. `also` has more kinds of error to count as one."""
    failures: tuple[type[Exception], ...] = (RuntimeError, ValueError, AssertionError, *also)
    try:
        yield
    except failures as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        cause = f"it fails on an input of {' x '.join(map(str, pixels.shape[2:]))} pixels ({first_line(error)})"
        raise WeightsError(f"{cause}. Check `preprocess`.") from error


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
        with blaming_preprocess(pixels, TypeError), torch.inference_mode(), self:
            self.output = tower(pixels.to(next(tower.parameters()).device))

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
            layout = Layout(channels_first=is_first and not (is_last and self._is_channels_last))
            return layout if is_first or is_last else None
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


class Tapped(nn.Module):
    """An image tower that returns a tuple: its usual features, and then the `(n, width)` vectors of each layer.

    Args:
        tower: The tower to run.
        network: The part of the tower that holds the image blocks, and no text blocks.
        layers: The numbers of the blocks, from 1.
        samples: The inputs of two images, on which the blocks' patches are told from their other tokens.

    Raises:
        WeightsError: If the network has no block of one of these numbers, or its patches cannot be told.
    """

    def __init__(self, tower: nn.Module, network: nn.Module, layers: Sequence[int], samples: Tensor) -> None:
        super().__init__()
        self.tower, self._layers, blocks = tower, layers, image_blocks(network)
        if max(layers) > len(blocks):
            raise WeightsError(f"it has {counted(len(blocks), 'block')}, so `layers` cannot have {max(layers)}.")
        self._layouts: dict[int, Layout] = {}
        for number in layers:
            blocks[number - 1].register_forward_hook(partial(self._note, number))
        trace = Trace(self, samples)
        for number, states in zip(layers, trace.output[1:], strict=True):
            if (layout := trace.layout(states)) is None:
                raise WeightsError(f"orch cannot tell the patches in what block {number} gives. Delete `layers`.")
            self._layouts[number] = layout

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        _PASS.vectors = {}
        features = self.tower(pixels)
        return features, *(_PASS.vectors.get(number) for number in self._layers)

    def _note(self, number: int, block: nn.Module, inputs: Any, output: Any) -> None:
        """Note a block's output. Once its layout is known it is pooled at once, which frees the tokens."""
        states = output[0] if isinstance(output, tuple) else output
        if number in self._layouts:
            patches = self._layouts[number].patches(states).float()
            states = layer_norm(patches, patches.shape[-1:]).mean(dim=1)
        _PASS.vectors[number] = states


def image_blocks(network: nn.Module) -> list[nn.Module]:
    """Return an image network's blocks, in the order in which they run."""
    if hasattr(network, "layer1"):  # a ResNet names each of its stages
        return [module for name, module in network.named_children() if name.startswith("layer")]
    lists = {
        name: list(module)
        for name, module in network.named_modules()
        if name.rpartition(".")[2] in _BLOCK_LISTS and isinstance(module, nn.ModuleList | nn.Sequential)
    }
    # With a list for each stage, or for an encoder and a decoder, a number would not say which block is meant.
    if lists and all(f"{name}.".startswith(f"{min(lists, key=len)}.") for name in lists):
        return min(lists.items())[1]
    raise WeightsError(f"orch finds no single list of blocks in a {type(network).__name__}. Delete `layers`.")
