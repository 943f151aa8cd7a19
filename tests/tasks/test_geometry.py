import pytest
import torch
from torch.testing import assert_close

from tasks import matrices
from tasks.errors import NumericalError
from tasks.fitting.points import make_geometry
from tasks.geometry.mean import frechet_mean, group_means
from tasks.study.choices import GEOMETRIES

SPACES = [("euclidean", None), ("spherical", None), ("hyperbolic", 1.0), ("hyperbolic", 0.1), ("hyperbolic", 7.0)]


@pytest.fixture(params=SPACES, ids=str)
def geometry(request):
    return make_geometry(*request.param)


@pytest.fixture(params=range(4))
def points(request, geometry):
    generator = torch.Generator().manual_seed(request.param)
    return geometry.from_stored(0.4 + 0.7 * torch.randn(30, 6, dtype=torch.float64, generator=generator))


def test_exp_undoes_log(geometry, points):
    assert_close(geometry.exp(points[0], geometry.log(points[0], points)), points)


def test_the_log_of_the_base_point_is_zero(geometry, points):
    assert geometry.log(points[0], points[:1]).abs().max() < 1e-12


def test_distance_is_the_length_of_the_log_and_a_metric(geometry, points):
    lengths = geometry.coordinates(points[0], geometry.log(points[0], points)).norm(dim=1)
    distances = geometry.distance(points[:, None], points[None])
    assert_close(distances[0], lengths)
    assert_close(distances, distances.T)
    assert (distances[:, :, None] + distances[None] >= distances[:, None] - 1e-9).all()


def test_the_closed_forms_agree_with_geoopt(geometry, points):
    base, others, manifold = points[0], points[1:], geometry.manifold
    tangents = geometry.log(base, others)
    coordinates = geometry.coordinates(base, tangents)
    assert manifold.check_point_on_manifold(points)
    assert_close(tangents, manifold.logmap(base, others))
    assert_close(geometry.distance(base, others), manifold.dist(base, others))
    assert_close(geometry.exp(base, tangents / 3), manifold.expmap(base, tangents / 3))
    assert_close(coordinates @ coordinates[0], manifold.inner(base, tangents, tangents[:1].expand_as(tangents)))


@pytest.mark.parametrize("length", [1e-3, 1e-6, 1e-9])
def test_short_steps_keep_their_length(geometry, points, length):
    tangent = geometry.log(points[0], points[1:2])
    near = geometry.exp(points[0], tangent * length / geometry.coordinates(points[0], tangent).norm())
    assert geometry.distance(points[0], near).item() == pytest.approx(length, rel=1e-3)
    assert geometry.coordinates(points[0], geometry.log(points[0], near)).norm() == pytest.approx(length, rel=1e-3)


def test_a_composed_key_is_a_combination_of_base_and_tangent(geometry, points):
    base, tangents = points[0], geometry.log(points[0], points)
    alpha, beta = geometry.key_coefficients(base, geometry.coordinates(base, tangents).norm(dim=1), tangents @ base)
    assert_close(alpha[:, None] * base + beta[:, None] * tangents, geometry.as_key(points))


def test_the_weighted_logs_cancel_at_the_mean(geometry, points):
    weights = torch.linspace(0.1, 3, len(points), dtype=torch.float64)
    mean = frechet_mean(geometry, points, weights)
    assert (weights @ geometry.log(mean, points)).norm() / weights.sum() < 1e-8


def test_the_mean_of_one_point_is_that_point_and_of_two_their_midpoint(geometry, points):
    assert_close(frechet_mean(geometry, points[:1]), points[0])
    assert_close(frechet_mean(geometry, points[:2]), geometry.exp(points[0], geometry.log(points[0], points[1]) / 2))


@pytest.mark.parametrize("radius", [3, 6, 12])
def test_the_mean_of_widely_spread_hyperbolic_points_converges(radius):
    geometry, generator = make_geometry("hyperbolic", 1.0), torch.Generator().manual_seed(radius)
    directions = torch.nn.functional.normalize(torch.randn(40, 5, dtype=torch.float64, generator=generator))
    points = geometry.exp_origin(radius * directions)
    assert geometry.log(frechet_mean(geometry, points), points).mean(dim=0).norm() < 1e-7


@pytest.mark.parametrize("width", [2, 3, 8, 384])
@pytest.mark.parametrize("offset", [0.0, 0.3, 1.0])
def test_the_spheres_mean_is_the_one_that_plain_gradient_steps_reach(width, offset):
    sphere, generator = make_geometry("spherical"), torch.Generator().manual_seed(width)
    for count in (3, 5, 20, 200):
        vectors = torch.randn(count, width, dtype=torch.float64, generator=generator) + offset
        points = sphere.from_stored(vectors)
        mean = sphere.project_mean(points.mean(dim=0))
        while (gradient := sphere.log(mean, points).mean(dim=0)).norm() > 1e-10:
            mean = sphere.exp(mean, gradient)
        assert_close(frechet_mean(sphere, points), mean, rtol=0, atol=1e-6)


def test_the_mean_of_wide_embeddings_on_the_sphere_takes_few_steps(monkeypatch):
    monkeypatch.setattr("tasks.geometry.mean._MOST_STEPS", 4)
    sphere, generator = make_geometry("spherical"), torch.Generator().manual_seed(0)
    points = sphere.from_stored(0.75 + torch.randn(1000, 384, dtype=torch.float64, generator=generator))
    assert sphere.log(frechet_mean(sphere, points), points).mean(dim=0).norm() < 1e-8


def test_a_mean_that_does_not_converge_is_an_error(monkeypatch):
    monkeypatch.setattr("tasks.geometry.mean._MOST_STEPS", 2)
    geometry = make_geometry("hyperbolic", 1.0)
    points = geometry.from_stored(
        9 * torch.randn(9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    )
    with pytest.raises(NumericalError, match="did not converge"):
        frechet_mean(geometry, points)


def test_opposite_points_on_the_sphere_have_no_mean():
    with pytest.raises(NumericalError, match="cancel"):
        frechet_mean(make_geometry("spherical"), torch.tensor([[1.0, 0], [-1, 0]], dtype=torch.float64))


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("block", [50, 1 << 20])
def test_the_means_of_all_groups_together_are_each_groups_own(name, block, monkeypatch):
    monkeypatch.setitem(matrices._ELEMENTS, "cpu", block)
    geometry, random = make_geometry(name), torch.Generator().manual_seed(0)
    points = geometry.from_stored(1 + torch.randn(60, 5, generator=random, dtype=torch.float64))
    weights, groups = torch.rand(60, generator=random, dtype=torch.float64), (torch.arange(60.0) ** 0.6).long()
    means = group_means(geometry, points, weights, groups, 14)
    for group in groups.unique():
        own = frechet_mean(geometry, points[groups == group], weights[groups == group])
        torch.testing.assert_close(means[group], own, rtol=0, atol=1e-8)
    assert means[13].equal(points[0])
