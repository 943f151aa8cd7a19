"""Weights of training images. Each function takes their `(n,)` pair numbers and returns `(n,)` float64 weights."""

from pkgutil import resolve_name

import torch
from torch import Tensor

from tasks.errors import InputError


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


def plugin_weights(reference: str, points: Tensor, pairs: Tensor) -> Tensor:
    """Those of a user's class with a method `weights(points, pairs)`.

    Raises:
        InputError: If they are no weights.
    """
    weights = torch.as_tensor(
        resolve_name(reference)().weights(points, pairs), dtype=torch.float64, device=pairs.device
    )
    usable = weights.shape == pairs.shape and weights.isfinite().all() and (weights >= 0).all()
    if not (usable and torch.bincount(pairs, weights)[pairs].all()):
        raise InputError(
            f"{reference}: `weights` must return a finite number of 0 or more for each of the {len(pairs):,} images, "
            "and some weight for each pair."
        )
    return weights


def _share_within_pairs(pairs: Tensor, masses: Tensor) -> Tensor:
    return masses / torch.bincount(pairs, masses)[pairs]
