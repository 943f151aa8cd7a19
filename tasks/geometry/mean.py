"""Weighted Fréchet means. A mean is the point that minimises the weighted sum of squared distances to some points."""

import torch
from torch import Tensor

from tasks.errors import NumericalError
from tasks.geometry.base import Geometry
from tasks.matrices import multiply, row_blocks

TOLERANCE = 1e-9
_WORST_ROUNDING = 1e-3
_MOST_STEPS = 20_000
_LEAST_DIVISOR = 0.6  # the sphere's Hessian is at most 1, so any step shorter than twice the gradient descends


def frechet_mean(geometry: Geometry, points: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the `(d,)` mean of `(n, d)` points. Without `(n,)` `weights`, all points count equally.

    Raises:
        NumericalError: If the search for it does not converge.
    """
    weights = points.new_ones(len(points)) if weights is None else weights
    return _descend(geometry, points[None], weights[None])[0]


def group_means(geometry: Geometry, points: Tensor, weights: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return the `(count, d)` mean of each group's points, given their `(n,)` group numbers.

    Groups of similar size are padded to one size and iterated together, so a GPU is waited for once a step and not once
    for each group. An empty group gets the first point.

    Raises:
        NumericalError: If the search for a mean does not converge.
    """
    sizes, members = torch.bincount(groups, minlength=count), groups.argsort(stable=True)
    starts, (descending, order) = sizes.cumsum(dim=0) - sizes, sizes.sort(descending=True, stable=True)
    means, left, done = points[:1].repeat(count, 1), [size for size in descending.tolist() if size], 0
    while done < len(left):
        batch = next(row_blocks(len(left) - done, left[done] * points.shape[1], points.device))
        batched, places = order[done : done + batch.stop], torch.arange(left[done], device=points.device)
        rows = members[starts[batched, None] + torch.minimum(places, sizes[batched, None] - 1)]
        members_points = points.index_select(0, rows.flatten()).view(*rows.shape, -1)
        means[batched] = _descend(geometry, members_points, weights[rows] * (places < sizes[batched, None]))
        done += batch.stop
    return means


def _descend(geometry: Geometry, points: Tensor, weights: Tensor) -> Tensor:
    """Return the `(G, d)` means of `(G, m, d)` points with `(G, m)` weights, by Riemannian gradient descent."""
    weights = weights / weights.sum(dim=1, keepdim=True)
    means, longest = geometry.project_mean(_weighted_sums(weights, points)), torch.nan
    for _ in range(_MOST_STEPS):
        of_points, of_base = geometry.log_coefficients(means, points)
        pulls = torch.linalg.vecdot(weights, of_base)[:, None]
        gradients = _weighted_sums(weights * of_points, points) + pulls * means  # the mean Log, without each Log
        lengths, roundings = geometry.coordinates(means, gradients).norm(dim=1), geometry.rounding(means)
        moving = lengths > TOLERANCE + roundings
        longest, roughest, any_moving = torch.stack([lengths.max(), roundings.max(), moving.max().double()]).tolist()
        if not longest < torch.inf:
            raise NumericalError("the points have no Fréchet mean: they cancel each other out, or are not finite")
        if not any_moving:
            if geometry.curved and roughest > _WORST_ROUNDING:
                raise NumericalError("the Fréchet mean is too far from the origin for float64; check the curvature")
            return means
        steps = gradients / _step_divisors(-pulls, geometry.dimension(means))
        means = torch.where(moving[:, None], geometry.exp(means, steps), means)
    raise NumericalError(f"the Fréchet mean did not converge in {_MOST_STEPS:,} steps (gradient {longest:.1e})")


def _step_divisors(across: Tensor, dimension: int) -> Tensor:
    """Return the numbers to divide the gradients by, for steps that are close to Newton's but cannot diverge.

    Half the squared distance `r` to a point has the second derivative 1 in the point's direction. Across that direction
    it has `r cot r` on the sphere, 1 in flat space and `r coth r` on the hyperboloid; `across` is the mean of that over
    the points. Above 1, it bounds the Hessian and is the divisor. Below 1, the Hessian's average eigenvalue is.
    """
    return (across + (1 - across).clamp_min(0) / max(dimension, 1)).clamp_min(_LEAST_DIVISOR)


def _weighted_sums(weights: Tensor, points: Tensor) -> Tensor:
    return multiply(weights[:, None], points)[:, 0]
