import math

import numpy as np
import pytest
import torch

from tasks.errors import NumericalError
from tasks.fitting.points import Whitening, make_geometry
from tasks.study.choices import GEOMETRIES
from tests.support import dense


def vectors(count, width, seed=0):
    return 0.5 + np.random.default_rng(seed).normal(size=(count, width)) * np.geomspace(0.02, 0.6, width)


def whitened(name, stored, training, **options):
    geometry = make_geometry(name, 0.7 if name == "hyperbolic" else None)
    points = geometry.from_stored(torch.tensor(stored))
    whitening = Whitening.fit(geometry, points[:training], **options)
    return whitening, whitening.apply_(points)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize(("shrinkage", "strength"), [(0, 1), (0.1, 0.5), (1, 1), (0.3, 0)])
@pytest.mark.parametrize("training", [50, 5], ids=["many images", "fewer images than dimensions"])
def test_whitening_matches_the_formulas(name, shrinkage, strength, training):
    stored, space = vectors(60, 8), dense.space_of(name, 0.7)
    expected = dense.whiten(space, space.place(stored), np.arange(60) < training, shrinkage, strength)
    found = whitened(name, stored, training, shrinkage=shrinkage, strength=strength)[1]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_full_euclidean_whitening_gives_unit_covariance():
    np.testing.assert_allclose(
        whitened("euclidean", vectors(99, 6), 99, shrinkage=0, strength=1)[1].T.cov(), np.eye(6), atol=1e-9
    )


def test_the_floor_bounds_the_gain_of_a_direction_without_variance():
    stored = vectors(40, 4) * [1, 1, 1, 0]
    whitening, _ = whitened("euclidean", stored, 40, shrinkage=0, strength=1)
    assert whitening.matrix[3, 3].item() == pytest.approx((1e-4 * stored.var(axis=0, ddof=1).mean()) ** -0.5)


def test_the_clamp_stops_a_point_short_of_the_antipode():
    stored = np.vstack([vectors(40, 4) * [1, 1, 1, 0], [0.5, 0.5, 0.5, 2]])
    whitening, points = whitened("spherical", stored, 40, shrinkage=0, strength=1)
    assert whitening.geometry.distance(whitening.mean, points[-1]).item() == pytest.approx(math.pi - 1e-3)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("count", [1, 7])
def test_equal_points_cannot_be_whitened(name, count):
    with pytest.raises(NumericalError, match="different embeddings"):
        whitened(name, np.tile(vectors(1, 4), (count, 1)), count, shrinkage=0.1, strength=1)
