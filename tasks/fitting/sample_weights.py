"""The weightings of training images. Each takes them with equal weights, and returns their `(n,)` float64 weights."""

from pkgutil import resolve_name

import torch
from torch import Tensor

from tasks.errors import InputError
from tasks.fitting.features import Features, fit_logistic
from tasks.fitting.primitives import Primitives
from tasks.networks import seeded


def sample(images: Primitives) -> Tensor:
    """Give every image the weight 1."""
    return images.weights


def uniform(images: Primitives) -> Tensor:
    """Give every pair a total weight of 1, shared equally among its images."""
    return _share_within(images.pairs, images.weights)


def by_class(images: Primitives) -> Tensor:
    """Give every object a total weight of 1, shared equally among its images."""
    return _share_within(images.concepts("obj", images.pairs), images.weights)


def alignment(images: Primitives, *, similarities: Tensor, temperature: float) -> Tensor:
    """Give every pair a total weight of 1, shared by a softmax of its images' `(n,)` similarities to its prompt."""
    return _softmax_within(images.pairs, similarities / temperature)


def afr(images: Primitives, *, afr_gamma: float, linear_penalty: float) -> Tensor:
    """Give every object a total weight of 1, of which most goes to the images that a linear probe finds hard.

    This is automatic feature reweighting (Qiu et al., 2023), which reads no attribute. An image's share is proportional
    to `exp(-afr_gamma * p)`, where `p` is the probability that the probe gives to its true object.
    """
    features = Features(images)
    coefficients, intercepts = fit_logistic(features, "obj", linear_penalty)
    logits = (images.points @ coefficients.T - coefficients @ features.centre) / features.scale + intercepts
    objects = features.labels("obj")
    return _softmax_within(objects, -afr_gamma * logits.softmax(dim=1).gather(1, objects[:, None])[:, 0])


def plugin_weights(reference: str, points: Tensor, pairs: Tensor) -> Tensor:
    """Return the weights that a plug-in's method `weights(points, pairs)` computes.

    Raises:
        InputError: Unless each image gets a finite weight of 0 or more, and each pair a positive total.
    """
    with seeded(0):  # it is given copies, which it may change
        returned = resolve_name(reference)().weights(points.clone(), pairs.clone())
    weights = torch.as_tensor(returned, dtype=torch.float64, device=pairs.device)
    usable = weights.shape == pairs.shape and weights.isfinite().all() and (weights >= 0).all()
    if not (usable and torch.bincount(pairs, weights)[pairs].all()):
        raise InputError(
            f"{reference}: `weights` must return a finite number of 0 or more for each of the {len(pairs):,} images, "
            "and some weight for each pair."
        )
    return weights


def _softmax_within(groups: Tensor, logits: Tensor) -> Tensor:
    # Subtract each group's own maximum, or all of a group's weights could underflow to zero.
    highest = logits.new_full((int(groups.max()) + 1,), -torch.inf).scatter_reduce(0, groups, logits, "amax")
    return _share_within(groups, (logits - highest[groups]).exp())


def _share_within(groups: Tensor, masses: Tensor) -> Tensor:
    return masses / torch.bincount(groups, masses)[groups]
