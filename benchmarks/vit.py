"""A vision transformer with random weights, in torch alone, for machines that have no model library."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

# Width, depth, heads and patch size.
SIZES = {"ViT-B/16": (768, 12, 12, 16), "ViT-L/14": (1024, 24, 16, 14)}


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.out = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        queries, keys, values = self.qkv(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        states = states + self.out(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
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
