"""Running an image tower on a CPU with its matrix products in bfloat16, and everything else in float32.

Processors with AMX or AVX-512 BF16 multiply bfloat16 matrices several times as fast as float32 ones. The sum that runs
from block to block stays in float32, so that rounding errors do not pile up in it.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_QUICK_GELU_SLOPE = 1.702
_USUAL_ROWS = 1024  # oneDNN lays weights out to suit about this many tokens, but they work with any number
_MOST_PACKED_INPUTS = 2048  # with more inputs than this, oneDNN's product is quicker on weights that are not packed


class MixedPrecision:
    """A version of a float32 tower that shares its weights, and keeps bfloat16 copies of those of its linear maps."""

    def __init__(self, tower: nn.Module) -> None:
        self._tower = copy.deepcopy(tower, {id(weights): weights for weights in tower.parameters()})
        for module in list(self._tower.modules()):
            if [type(part).__name__ for part in module.children()] == ["Linear", "QuickGELU", "Linear"]:
                _fuse_quick_gelu(module)
        self._products = _Products(tower)

    def __call__(self, pixels: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16), _Bfloat16Products(self._products):
            return self._tower(pixels.float())


class _Product(nn.Module):
    """A linear map in bfloat16. Its weights are packed once into oneDNN's layout, rather than at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, then_silu: bool = False) -> None:
        super().__init__()
        self._weight, self._then_silu = weight.detach().bfloat16(), then_silu
        self._bias = None if bias is None else bias.detach().bfloat16()
        can_pack = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        if can_pack and weight.shape[1] <= _MOST_PACKED_INPUTS:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _USUAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._weight.is_mkldnn:
            activation = "swish" if self._then_silu else "none"
            return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self._weight, self._bias, activation, [], "")
        outputs = functional.linear(inputs.bfloat16(), self._weight, self._bias)
        return functional.silu(outputs) if self._then_silu else outputs


def _fuse_quick_gelu(feed_forward: nn.Module) -> None:
    """Make a block's feed-forward network compute its QuickGELU inside its first product.

    QuickGELU is `silu(1.702 x) / 1.702`. The two factors move into the weights on either side of it.
    """
    children: dict[str, Any] = dict(feed_forward.named_children())
    widen, _, narrow = children.values()
    first = _Product(widen.weight * _QUICK_GELU_SLOPE, widen.bias * _QUICK_GELU_SLOPE, then_silu=True)
    last = _Product(narrow.weight / _QUICK_GELU_SLOPE, narrow.bias)
    for name, part in zip(children, (first, nn.Identity(), last), strict=True):
        setattr(feed_forward, name, part)


class _Products(dict[tuple[object, ...], _Product]):
    """The `_Product` of each linear map whose weights are a tower's parameters, or slices of them."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self._storages = {weights.untyped_storage().data_ptr() for weights in tower.parameters()}

    def find(self, weight: Tensor, bias: Tensor | None = None) -> _Product | None:
        """Return the product with these weights, or None if a forward pass computed them, so that they may change."""
        parts = [weight] if bias is None else [weight, bias]
        if any(part.untyped_storage().data_ptr() not in self._storages for part in parts):
            return None
        if (key := tuple((part.data_ptr(), part.shape, part.stride()) for part in parts)) not in self:
            self[key] = _Product(weight, bias)
        return self[key]


class _Bfloat16Products(TorchFunctionMode):
    """A context for one forward pass, in which linear maps run as `_Product`s."""

    def __init__(self, products: _Products) -> None:
        super().__init__()
        self._products = products
        self._rounded: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and not kwargs and (product := self._products.find(*args[1:])):
            # Attention's queries, keys and values are three maps in a row of one input, which is rounded once.
            if self._rounded is None or self._rounded[0] is not args[0]:
                self._rounded = args[0], args[0].bfloat16()
            return product(self._rounded[1])
        self._rounded = None  # any other operation may change that input in place
        outputs = func(*args, **(kwargs or {}))
        # A ViT's running sum starts from a convolution's output, and would otherwise take on its precision.
        return outputs.float() if func is functional.conv2d else outputs
