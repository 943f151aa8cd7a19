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

from tasks.errors import WeightsError, counted

# What the libraries call their list of blocks. A convolutional network's blocks are its stages.
_BLOCK_LISTS = ("layer", "layers", "blocks", "resblocks", "stages")
_SPECIAL_TOKENS = ("cls_token", "class_embedding", "distillation_token", "dist_token", "register_tokens", "reg_token")
_PASS = threading.local()  # several threads may run one tower at once, so each collects its own vectors


def count_special_tokens(network: nn.Module) -> int:
    """Return how many of an image network's tokens stand for no patch, as a class token or a register does."""
    tokens = [value for key, value in network.named_parameters() if key.rpartition(".")[2] in _SPECIAL_TOKENS]
    return sum(value.numel() // value.shape[-1] for value in tokens)


def has_channels_last(network: nn.Module) -> bool:
    """Return whether a network's feature maps are `(n, height, width, channels)`, as those of timm's Swin are."""
    return any(getattr(module, "output_fmt", None) == "NHWC" for module in network.modules())


def patch_tokens(states: Tensor, special_tokens: int, channels_last: bool) -> Tensor:
    """Return the `(n, patches, width)` tokens of a sequence or of a feature map, without the special ones."""
    if states.ndim == 4:
        return states.flatten(1, 2) if channels_last else states.flatten(2).mT
    return states[:, special_tokens:]


class Tapped(nn.Module):
    """An image tower that returns a tuple: its usual features, and then the `(n, width)` vectors of each layer.

    Args:
        tower: The tower to run.
        network: The part of the tower that holds the image blocks, and no text blocks.
        layers: The numbers of the blocks, from 1.

    Raises:
        WeightsError: If the network has no block of one of these numbers.
    """

    def __init__(self, tower: nn.Module, network: nn.Module, layers: Sequence[int]) -> None:
        super().__init__()
        self.tower, self._layers, blocks = tower, layers, image_blocks(network)
        if max(layers) > len(blocks):
            raise WeightsError(f"it has {counted(len(blocks), 'block')}, so `layers` cannot have {max(layers)}.")
        channels_last = has_channels_last(network)
        for number in layers:
            blocks[number - 1].register_forward_hook(_Tap(number, count_special_tokens(network), channels_last))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        _PASS.vectors = {}
        features = self.tower(pixels)
        return features, *(_PASS.vectors[number] for number in self._layers)


@dataclass(frozen=True)
class _Tap:
    """A forward hook that pools a block's output at once, so that no block's tokens stay in memory."""

    number: int
    special_tokens: int
    channels_last: bool

    def __call__(self, block: nn.Module, inputs: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        tokens = patch_tokens(states, self.special_tokens, self.channels_last)
        _PASS.vectors[self.number] = layer_norm(tokens.float(), tokens.shape[-1:]).mean(dim=1)


def image_blocks(network: nn.Module) -> list[nn.Module]:
    """Return an image network's blocks, in the order in which they run."""
    if hasattr(network, "layer1"):  # a ResNet names each of its stages
        return [module for name, module in network.named_children() if name.startswith("layer")]
    for name, module in network.named_modules():
        if name.rpartition(".")[2] in _BLOCK_LISTS and isinstance(module, nn.ModuleList | nn.Sequential):
            return list(module)
    raise WeightsError(f"orch cannot find the blocks of a {type(network).__name__}. Delete `layers`.")
