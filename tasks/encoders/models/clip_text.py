"""Adapters that make open_clip's tokenizer and transformer blocks usable in a `CausalTower`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor
from torch.nn.functional import linear

from tasks.encoders.models.causal import Layer, Tokens


class WordTokenizer:
    """A quicker wrapper of `SimpleTokenizer`, which encodes each distinct word only once and adds no padding."""

    def __init__(self, tokenizer: SimpleTokenizer) -> None:
        self._tokenizer, self._word = tokenizer, cache(tokenizer.encode)

    def __call__(self, prompts: Sequence[str]) -> list[Tokens]:
        return list(map(self._tokens, prompts))

    def _tokens(self, prompt: str) -> Tokens:
        start, end = self._tokenizer.sot_token_id, self._tokenizer.eot_token_id
        # No token spans a space, so words can be encoded one by one. The tokenizer's repair of mojibake and HTML
        # entities may look across a space, so a prompt that could need repair is encoded whole.
        if prompt.isascii() and prompt.isprintable() and "&" not in prompt:
            inner = [token for word in prompt.split() for token in self._word(word)]
        else:
            inner = self._tokenizer.encode(prompt)
        tokens = (start, *inner[: self._tokenizer.context_length - 2], end)
        return tokens[: tokens.index(max(tokens)) + 1]  # CLIP takes its features from the token with the highest id


def split_block(block: Any) -> Layer:
    """Convert one of open_clip's `ResidualAttentionBlock`s to a `Layer`."""
    attention = block.attn

    def project(states: Tensor) -> Sequence[Tensor]:
        return linear(block.ln_1(states), attention.in_proj_weight, attention.in_proj_bias).chunk(3, dim=-1)

    def finish(states: Tensor, attended: Tensor) -> Tensor:
        states = states + block.ls_1(attention.out_proj(attended))
        return states + block.ls_2(block.mlp(block.ln_2(states)))

    return Layer(attention.num_heads, project, finish)
