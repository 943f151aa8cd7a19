"""Transformers with random weights, in torch alone, for machines that have no model library."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from tasks.encoders.models.causal import CausalTower, Layer, Tokens

# Width, depth, heads and patch size.
SIZES = {"ViT-B/16": (768, 12, 12, 16), "ViT-L/14": (1024, 24, 16, 14)}
_CONTEXT, _VOCABULARY = 77, 1000


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, *, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal, self.out = heads, causal, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        queries, keys, values = self.qkv(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=self.causal)
        return self.finish(states, attended.transpose(1, 2).flatten(2))

    def project(self, states: Tensor) -> Sequence[Tensor]:
        return self.qkv(states).chunk(3, dim=-1)

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = states + self.out(attended)
        return states + self.mlp(states)


class ViT(nn.Module):
    """From 224 x 224 inputs to the class token."""

    def __init__(self, width: int, depth: int, heads: int, patch: int) -> None:
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, width, patch, patch), nn.LayerNorm(width)
        self.positions = nn.Parameter(0.02 * torch.randn(1 + (224 // patch) ** 2, width))
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = nn.functional.pad(self.patches(pixels).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return self.norm(self.blocks(tokens + self.positions)[:, 0])


class TextTower(nn.Module):
    """A causal tower like CLIP's. A prompt is its tokens' numbers, with spaces between them."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_VOCABULARY, width), nn.Embedding(_CONTEXT, width)
        self.blocks = nn.Sequential(*(_Block(width, heads, causal=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, prompts: Sequence[str]) -> Tensor:
        """Pad each prompt to the full context, as CLIP's own code does."""
        sequences = _tokenize(prompts)
        padded = torch.tensor([[*each, *[0] * (_CONTEXT - len(each))] for each in sequences])
        states = self.blocks(self.tokens(padded.to(self.tokens.weight.device)) + self.positions.weight)
        return self.norm(states[list(range(len(sequences))), [len(each) - 1 for each in sequences]])

    def shared_prefixes(self) -> CausalTower:
        """Return the same tower as orch runs it."""
        layers = [Layer(block.heads, block.project, block.finish) for block in self.blocks]
        return CausalTower(_tokenize, self.tokens.weight, self.positions.weight, layers, self.norm)


def _tokenize(prompts: Sequence[str]) -> list[Tokens]:
    return [tuple(map(int, prompt.split())) for prompt in prompts]
