"""Taking the vectors of an image tower's inner layers during the forward pass that gives its output.

A layer's vector is the mean over the patch tokens that one block returns. Each token is first layer-normed, without a
scale or a shift.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import layer_norm

from tasks.encoders.models.trace import Layout, Trace
from tasks.errors import WeightsError, counted

# What the libraries call their list of blocks. A convolutional network's blocks are its stages.
_BLOCK_LISTS = ("layer", "layers", "blocks", "resblocks", "stages")
_PASS = threading.local()  # several threads may run one tower at once, so each collects its own vectors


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
        taps = [_Tap(number) for number in layers]
        for tap in taps:
            blocks[tap.number - 1].register_forward_hook(tap)
        trace = Trace(self, samples)
        for tap, states in zip(taps, trace.output[1:], strict=True):
            if (layout := trace.layout(states)) is None:
                raise WeightsError(f"orch cannot tell the patches in what block {tap.number} gives. Delete `layers`.")
            tap.layout = layout

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        _PASS.vectors = {}
        features = self.tower(pixels)
        return features, *(_PASS.vectors.get(number) for number in self._layers)


@dataclass
class _Tap:
    """A forward hook that notes a block's output. Given its `layout`, it pools it at once, which frees the tokens."""

    number: int
    layout: Layout | None = None

    def __call__(self, block: nn.Module, inputs: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if self.layout:
            patches = self.layout.patches(states).float()
            states = layer_norm(patches, patches.shape[-1:]).mean(dim=1)
        _PASS.vectors[self.number] = states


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
