"""The training points as the baselines see them, and the logistic regression that is fitted on those.

It minimises the weighted mean cross-entropy plus `penalty / 2` times the sum of the squared coefficients. Intercepts
are not penalised. That is scikit-learn's `LogisticRegression` with `C = 1 / (penalty * the sum of the weights)`.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from tasks.datasets.labels import Concept
from tasks.errors import NumericalError
from tasks.fitting.primitives import Primitives
from tasks.matrices import blocks_of, multiply, row_blocks

_MOST_STEPS = 2000
_SHORTEST_FIRST_STEP = 1e-6
_INTERCEPT_CURVATURE = 1e-3  # as a share of its curvature at the start. An intercept has no penalty that bounds it
_MOST_FLOAT64_PRODUCTS = 1e8  # a larger problem is solved in float32, which is twice as fast
# For each precision, the relative fall of the loss below which a step ends the search.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-6}


@dataclass
class Features:
    """The standardised points of `primitives`, and the weighted moments that linear models are fitted from.

    Attributes:
        primitives: The training points, with their pairs and weights.
        searches: Where the `knn` fits of one cell keep the neighbours that they all need.
    """

    primitives: Primitives
    searches: dict[str, Any] = field(default_factory=dict)
    _designs: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False, repr=False)
    _moments: dict[Concept, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def mean(self) -> Tensor:
        """The `(d,)` plain mean of the points."""
        return self.primitives.points.mean(dim=0)

    @cached_property
    def scale(self) -> float:
        """The RMS length of the centred points, or 1 if they are all equal."""
        points = self.primitives.points
        squares = sum(float((points[rows] - self.mean).square().sum()) for rows in blocks_of(points))
        return (squares / len(points)) ** 0.5 or 1.0

    @cached_property
    def shares(self) -> Tensor:
        """The `(n,)` weights of the points, scaled to add up to 1."""
        return self.primitives.weights / self.primitives.weights.sum()

    @cached_property
    def centre(self) -> Tensor:
        """The `(d,)` weighted mean of the points. A model with an intercept is simplest to fit around it."""
        return self.shares @ self.primitives.points

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The `(d,)` eigenvalues of the features' weighted covariance, and its `(d, d)` eigenvectors as columns."""
        covariance = self.centre.new_zeros(len(self.centre), len(self.centre))
        for rows in blocks_of(self.primitives.points):
            weighted = self.centred(rows).mul_(self.shares[rows, None].sqrt())
            covariance += multiply(weighted.T, weighted)
        variances, axes = torch.linalg.eigh(covariance)
        return variances.clamp_min(0), axes

    @cached_property
    def directions(self) -> Tensor:
        """The `(n, d)` float32 unit vectors from the plain mean to the points."""
        return directions_from(self.mean, self.primitives.points)

    def design(self, dtype: torch.dtype) -> Tensor:
        """Return `(n, d + 1)` each point's features along the axes of `spectrum`, followed by a 1 for an intercept."""
        if dtype not in self._designs:
            points, axes = self.primitives.points, self.spectrum[1].to(dtype)
            design = points.new_ones(len(points), len(axes) + 1, dtype=dtype)
            for rows in blocks_of(points):
                design[rows, :-1] = multiply(self.centred(rows).to(dtype), axes)
            self._designs[dtype] = design
        return self._designs[dtype]

    def centred(self, rows: slice) -> Tensor:
        """Return the features of some points, measured from `centre`."""
        return (self.primitives.points[rows] - self.centre).div_(self.scale)

    def labels(self, kind: Concept) -> Tensor:
        """Return the `(n,)` number of each point's attribute or object."""
        return self.primitives.concepts(kind, self.primitives.pairs)

    def class_moments(self, kind: Concept) -> tuple[Tensor, Tensor]:
        """Return each concept's `(concepts,)` share of the weight, and its `(concepts, d)` weighted sum of features."""
        if kind not in self._moments:
            labels, count = self.labels(kind), len(self.primitives.present(kind))
            sums = self.centre.new_zeros(count, len(self.centre))
            for rows in blocks_of(self.primitives.points):
                sums.index_add_(0, labels[rows], self.centred(rows).mul_(self.shares[rows, None]))
            self._moments[kind] = torch.bincount(labels, self.shares, minlength=count), sums
        return self._moments[kind]


def directions_from(origin: Tensor, points: Tensor) -> Tensor:
    """Return the `(n, d)` float32 unit vectors from `origin` to `points`. A point at the origin gets zeros."""
    found = torch.empty_like(points, dtype=torch.float32)
    for rows in blocks_of(points):
        found[rows] = torch.nn.functional.normalize(points[rows] - origin, dim=1, eps=1e-300)
    return found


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
