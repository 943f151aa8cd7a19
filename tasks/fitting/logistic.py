"""Weighted multinomial logistic regression, fitted by L-BFGS.

It minimises the weighted mean cross-entropy plus `penalty / 2` times the sum of the squared coefficients. Intercepts
are not penalised. That is scikit-learn's `LogisticRegression` with `C = 1 / (penalty * the sum of the weights)`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.datasets.labels import Concept
from tasks.errors import NumericalError
from tasks.fitting.features import Features
from tasks.matrices import multiply

_MOST_STEPS = 2000
_SHORTEST_FIRST_STEP = 1e-6
_INTERCEPT_CURVATURE = 1e-3  # as a share of its curvature at the start. An intercept has no penalty that bounds it
_MOST_FLOAT64_PRODUCTS = 1e8  # a larger problem is solved in float32, which is twice as fast
# For each precision, the relative fall of the loss below which a step ends the search.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-6}


def fit_logistic(features: Features, kind: Concept, penalty: float) -> tuple[Tensor, Tensor]:
    """Return the `(concepts, d)` coefficients and `(concepts,)` intercepts that predict the attribute or the object.

    They apply to `Features.centred`. A concept with no training image has the intercept minus infinity.

    Raises:
        NumericalError: If the search does not converge.
    """
    present, (variances, axes) = features.primitives.present(kind), features.spectrum
    labels = (present.cumsum(dim=0) - 1)[features.labels(kind)]
    priors, sums = (moment[present] for moment in features.class_moments(kind))
    is_small = features.primitives.points.numel() * len(priors) <= _MOST_FLOAT64_PRODUCTS
    design = features.design(dtype := torch.float64 if is_small else torch.float32)
    penalties = torch.cat([torch.full_like(variances, penalty), variances.new_zeros(1)])[:, None]

    # The search starts where every point gets the priors. The loss and its gradient there need no pass over the points.
    start = torch.cat([priors.new_zeros(len(axes), len(priors)), priors.log()[None]])
    at_start = -(priors * priors.log()).sum(), torch.cat([-(sums @ axes).T, torch.zeros_like(priors)[None]])
    # Measuring each unknown against the loss's curvature at the start cuts the number of steps several times over.
    units = (torch.cat([variances, variances.new_ones(1)])[:, None] * priors + penalties).rsqrt()
    # SciPy's first step has the length 1. This keeps it from going further than Newton's step would.
    units *= (units * at_start[1]).norm().clamp(_SHORTEST_FIRST_STEP, 1)
    least_curvatures = torch.cat([torch.full_like(start[:-1], penalty), _INTERCEPT_CURVATURE * priors[None]])

    def unknowns(steps: NDArray[np.float64]) -> Tensor:
        return start + units * torch.tensor(steps, device=start.device).view_as(start)

    def objective(steps: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = unknowns(steps)
        loss, gradient = _cross_entropy(design, labels, features.shares, weights.to(dtype)) if steps.any() else at_start
        loss, gradient = loss + (penalties * weights.square()).sum() / 2, gradient + penalties * weights
        # The penalty's curvature bounds how far the loss can still fall. Within the tolerance, that ends the search.
        if (gradient.square() / least_curvatures).sum() / 2 <= _TOLERANCES[dtype] * loss:
            gradient = torch.zeros_like(gradient)
        return float(loss), (units * gradient).flatten().cpu().numpy()

    options = {"maxiter": _MOST_STEPS, "ftol": _TOLERANCES[dtype], "gtol": 0}
    found = minimize(objective, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options=options)
    if found.nit >= _MOST_STEPS or not np.isfinite(found.fun):
        raise NumericalError(f"the linear probe does not converge with the penalty {penalty:g}; raise it")
    weights = unknowns(found.x)
    coefficients = weights.new_zeros(len(present), len(axes))
    intercepts = weights.new_full((len(present),), -torch.inf)
    coefficients[present], intercepts[present] = (axes @ weights[:-1]).T, weights[-1]
    return coefficients, intercepts


def _cross_entropy(design: Tensor, labels: Tensor, shares: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean cross-entropy of `(d + 1, classes)` weights, and its float64 gradient."""
    loss, gradient = shares.new_zeros(()), torch.zeros_like(weights, dtype=torch.float64)
    for rows in row_blocks(len(design), weights.shape[1] // 4, design.device):
        logs = multiply(design[rows], weights).log_softmax(dim=1)
        loss -= logs.gather(1, labels[rows, None])[:, 0].double() @ shares[rows]
        errors = logs.clamp_min_(-60).exp_()  # tinier probabilities would be denormal numbers, which are slow
        errors[torch.arange(len(errors), device=errors.device), labels[rows]] -= 1
        gradient += multiply(design[rows].T, errors.mul_(shares[rows, None].to(errors.dtype)))
    return loss, gradient
