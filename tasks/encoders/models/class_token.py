"""Sparing a ViT's last block the work for tokens that nothing reads.

A model that pools its class token reads no other token of the last block. After that block's attention the tokens do
not mix any more, so its feed-forward network is needed for the class token alone. That is two thirds of a block.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from tasks.encoders.models.layers import image_blocks


def skip_unread_tokens(network: nn.Module, run: Callable[[], Tensor]) -> None:
    """Give the last feed-forward network only the first token, if no vector depends on the others.

    That is tried out with NaN in place of the other tokens, which spreads to whatever reads them.

    Args:
        network: The network that holds the image blocks.
        run: A function that runs the model on one image, and returns all the vectors that are wanted of it.
    """
    with suppress(Exception):  # another architecture may lack such a network, or fail on its one token
        feed_forward = image_blocks(network)[-1].get_submodule("mlp")
        with feed_forward.register_forward_pre_hook(_spoil_other_tokens):
            expected = run()
        if expected.isfinite().all():
            with feed_forward.register_forward_pre_hook(_first_token):
                is_same = (run() - expected).norm() <= 1e-4 * expected.norm()
            if is_same:
                feed_forward.register_forward_pre_hook(_first_token)


def _spoil_other_tokens(module: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
    (tokens,) = inputs
    if tokens.ndim != 3 or len(tokens) != 1:
        raise ValueError("the first axis does not count the images")
    return torch.cat([tokens[:, :1], torch.full_like(tokens[:, 1:], torch.nan)], dim=1)


def _first_token(module: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
    """Keep the `(n, 1, width)` first token. The block then adds its result to all tokens, by broadcasting."""
    return inputs[0][:, :1]
