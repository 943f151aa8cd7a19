"""Running an image tower on a CPU with its matrix products in bfloat16, and everything else in float32.

Processors with AMX or AVX-512 BF16 multiply bfloat16 matrices several times as fast as float32 ones. The sum that runs
from block to block stays in float32, so that rounding errors do not pile up in it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_USUAL_ROWS = 1024  # oneDNN lays weights out to suit about this many tokens, but they work with any number
_MOST_PACKED_INPUTS = 2048  # with more inputs than this, oneDNN's product is quicker on weights that are not packed


class MixedPrecision(TorchFunctionMode):
    """A version of a float32 tower that keeps bfloat16 copies of the weights of its linear maps.

    They are packed once into oneDNN's layout, rather than at every call.
    """

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self._tower, self._copies = tower, dict[tuple[object, ...], Tensor]()
        self._storages = {weights.untyped_storage().data_ptr() for weights in tower.parameters()}
        self._can_pack = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def __call__(self, pixels: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16), self:
            return self._tower(pixels.float())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Weights that are no parameter, nor a slice of one, were computed by this pass and may change.
        if func is functional.linear and not kwargs and args[1].untyped_storage().data_ptr() in self._storages:
            return self._linear(*args)
        outputs = func(*args, **(kwargs or {}))
        # A ViT's running sum starts from a convolution's output, and would otherwise take on its precision.
        return outputs.float() if func is functional.conv2d else outputs

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        key = weight.data_ptr(), weight.shape, weight.stride()
        if key not in self._copies:
            copy = weight.detach().bfloat16()
            if self._can_pack and weight.shape[1] <= _MOST_PACKED_INPUTS:
                copy = torch.ops.mkldnn._reorder_linear_weight(copy, _USUAL_ROWS)
            self._copies[key] = copy
        operands = inputs.bfloat16(), self._copies[key], None if bias is None else bias.bfloat16()
        if self._copies[key].is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
        return functional.linear(*operands)
