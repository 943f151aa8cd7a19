"""The weighted Fréchet mean."""

import math

from torch import Tensor

from tasks.errors import NumericalError
from tasks.geometry.base import Geometry

TOLERANCE = 1e-9
_WORST_ROUNDING = 1e-3


def frechet_mean(
    geometry: Geometry, points: Tensor, weights: Tensor | None = None, *, max_steps: int = 20_000
) -> Tensor:
    """Return the `(d,)` point that minimises the weighted sum of squared distances to the `(n, d)` points.

    The mean is found by Riemannian gradient descent. Without `(n,)` `weights`, all points count equally.

    Raises:
        NumericalError: If the descent does not converge.
    """
    weights = points.new_ones(len(points)) if weights is None else weights
    weights = weights / weights.sum()
    mean = geometry.project_mean(weights @ points)
    length = math.nan
    for _ in range(max_steps):
        of_points, of_base = geometry.log_coefficients(mean, points)
        pull = float(weights @ of_base)
        gradient = (weights * of_points) @ points + pull * mean  # the mean Log, without building each Log
        length = float(geometry.coordinates(mean, gradient).norm())
        rounding = geometry.rounding(mean)
        if not math.isfinite(length):
            raise NumericalError("the points have no Fréchet mean: they cancel each other out, or are not finite")
        if length <= TOLERANCE + rounding:
            if geometry.curved and rounding > _WORST_ROUNDING:
                raise NumericalError("the Fréchet mean is too far from the origin for float64; check the curvature")
            return mean
        # On the hyperboloid -pull is the mean of r coth r, which bounds the Hessian: a full step would diverge
        # for widely spread points. In the other geometries -pull is at most 1, so the step is a full one.
        mean = geometry.exp(mean, gradient / max(1.0, -pull))
    raise NumericalError(f"the Fréchet mean did not converge in {max_steps:,} steps (gradient {length:.1e})")
