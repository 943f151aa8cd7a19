"""Weights of training images. Each function takes their `(n,)` pair numbers and returns `(n,)` float64 weights."""

import torch
from torch import Tensor


def sample(pairs: Tensor) -> Tensor:
    """Every image counts the same."""
    return torch.ones(len(pairs), dtype=torch.float64, device=pairs.device)


def uniform(pairs: Tensor) -> Tensor:
    """Every pair counts the same, and so does every image within it."""
    return _share_within_pairs(pairs, sample(pairs))


def alignment(pairs: Tensor, similarities: Tensor, temperature: float) -> Tensor:
    """Every pair counts the same; within it, a softmax of each image's similarity to the pair's prompt."""
    logits = similarities / temperature
    # Taking off each pair's own maximum keeps a low temperature from emptying a pair.
    highest = logits.new_full((int(pairs.max()) + 1,), -torch.inf).scatter_reduce(0, pairs, logits, "amax")
    return _share_within_pairs(pairs, (logits - highest[pairs]).exp())


def _share_within_pairs(pairs: Tensor, masses: Tensor) -> Tensor:
    return masses / torch.bincount(pairs, masses)[pairs]
