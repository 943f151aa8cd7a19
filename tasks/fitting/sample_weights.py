"""The weightings of training images. Each takes the images' `(n,)` pair numbers and returns `(n,)` float64 weights."""

from pkgutil import resolve_name

import torch
from torch import Tensor

from tasks.errors import InputError


def sample(pairs: Tensor) -> Tensor:
    """Give every image the weight 1."""
    return torch.ones(len(pairs), dtype=torch.float64, device=pairs.device)


def uniform(pairs: Tensor) -> Tensor:
    """Give every pair a total weight of 1, shared equally among its images."""
    return _share_within_pairs(pairs, sample(pairs))


def alignment(pairs: Tensor, similarities: Tensor, temperature: float) -> Tensor:
    """Give every pair a total weight of 1, shared by a softmax of its images' `(n,)` similarities to its prompt."""
    logits = similarities / temperature
    # Subtract each pair's own maximum, or a low temperature could make all of a pair's weights underflow to zero.
    highest = logits.new_full((int(pairs.max()) + 1,), -torch.inf).scatter_reduce(0, pairs, logits, "amax")
    return _share_within_pairs(pairs, (logits - highest[pairs]).exp())


def plugin_weights(reference: str, points: Tensor, pairs: Tensor) -> Tensor:
    """Return the weights that a plug-in's method `weights(points, pairs)` computes.

    Raises:
        InputError: Unless each image gets a finite weight of 0 or more, and each pair a positive total.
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
