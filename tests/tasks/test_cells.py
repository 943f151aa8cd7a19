"""Whole cells against the dense oracle."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from tasks.datasets.labels import Labels
from tasks.fitting.points import CellPoints
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation, Settings
from tasks.study.tasks import WORLDS
from tests.support.dense import DenseCell, dense_metrics
from tests.support.synthetic import make_embeddings, make_labels, observed

FITTED = [name for name, entry in METHODS.items() if entry.in_paper and not entry.zero_shot]
ZERO_SHOT = [name for name, entry in METHODS.items() if entry.zero_shot]


def settings_of(geometry, weighting="uniform", whitening="none", base_point="weighted"):
    return Settings(
        geometry=geometry,
        weighting=weighting,
        whitening=whitening,
        base_point=base_point,
        temperature=0.09,
        shrinkage=0.1,
        strength=0.8,
    )


def metrics_of(settings, evaluation, embeddings, texts):
    return evaluate_cell(settings, [evaluation], embeddings, texts)[0].metrics


def assert_like_dense(settings, embeddings, texts, methods=FITTED):
    labels, oracle = embeddings.labels, DenseCell(settings, embeddings, texts)
    true, seen = labels.pairs_of("test"), labels.mask("train").ravel()
    for method, world in product(methods, WORLDS):
        scores = oracle.scores(method, world)
        summary = observed(settings, Evaluation("czsl", method, world), embeddings, texts)
        np.testing.assert_allclose(summary.true_scores, scores[np.arange(len(true)), true], rtol=1e-5, atol=1e-4)
        np.testing.assert_allclose(summary.unseen_scores[:, 0], scores[:, ~seen].max(1), rtol=1e-5, atol=1e-4)
        found = metrics_of(settings, Evaluation("czsl", method, world), embeddings, texts)
        expected = dense_metrics(scores, true, seen, labels.shape[1])
        for name in expected:
            assert found[name] == pytest.approx(expected[name]), (method, world, name)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("weighting", ["alignment", "uniform", "sample"])
@pytest.mark.parametrize("whitening", ["none", "paper"])
@pytest.mark.parametrize(("base_point", "seed"), [("weighted", 1), ("unweighted", 2), ("authors", 3)])
def test_fitted_methods(geometry, weighting, whitening, base_point, seed):
    data = make_embeddings(make_labels(seed), geometry, seed)
    assert_like_dense(settings_of(geometry, weighting, whitening, base_point), *data)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_zero_shot_methods(geometry):
    assert_like_dense(Settings(geometry=geometry), *make_embeddings(make_labels(), geometry), ZERO_SHOT)


@pytest.mark.parametrize(("native", "geometry"), [(a, b) for a in GEOMETRIES for b in GEOMETRIES if a != b])
def test_a_change_of_geometry_keeps_the_native_alignment(native, geometry):
    assert_like_dense(settings_of(geometry, "alignment"), *make_embeddings(make_labels(), native))


@pytest.mark.parametrize("scale", [3, 40])
@pytest.mark.parametrize("weighting", ["uniform", "alignment"])
def test_widely_spread_hyperbolic_points(scale, weighting):
    data = make_embeddings(make_labels(), "hyperbolic", scale=scale)
    assert_like_dense(settings_of("hyperbolic", weighting), *data)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("whitening", ["none", "paper"])
def test_fewer_images_than_dimensions(geometry, whitening):
    data = make_embeddings(make_labels(most=1), geometry, width=64, scale=0.05, noise=3)
    assert_like_dense(settings_of(geometry, whitening=whitening), *data)


def thinned(labels, left):
    """Move to `val` all but `left` training images of the first attribute, and of the last object."""
    splits = labels.splits.copy()
    attrs, objs = np.divmod(labels.pairs, labels.shape[1])
    first, last = attrs == 0, objs == labels.shape[1] - 1
    splits[first & last & (splits == 0)] = 1
    for members in (first, last):
        splits[np.flatnonzero(members & (splits == 0))[left:]] = 1
    return replace(labels, splits=splits)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("left", [0, 1])
def test_concepts_with_one_training_image_or_none(geometry, left):
    labels = thinned(make_labels(), left)
    assert labels.untrained()[:2] == (([], []) if left else (["a0"], ["o5"]))
    assert_like_dense(settings_of(geometry), *make_embeddings(labels, geometry))
    assert_like_dense(Settings(geometry=geometry), *make_embeddings(labels, geometry), ZERO_SHOT)


def test_metrics_that_need_unseen_images_are_null_without_them():
    labels = Labels.from_names(list("abab" * 3), list("xxyy" * 3), ["train"] * 8 + ["test"] * 4)
    for method, world in product(FITTED, WORLDS):
        metrics = metrics_of(
            settings_of("spherical"), Evaluation("czsl", method, world), *make_embeddings(labels, noise=0)
        )
        defined = {name: value for name, value in metrics.items() if value is not None}
        assert defined == {"seen": 100, "pair_acc": 100, "attr_acc": 100, "obj_acc": 100}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("method", ["zs_prim", "gde_prim", "int_prim"])
def test_robustness(geometry, method):
    labels = thinned(make_labels(), 0 if geometry == "spherical" else 3)
    settings = Settings(geometry=geometry) if method == "zs_prim" else settings_of(geometry, "sample")
    data, groups = make_embeddings(labels, geometry), labels.pairs_of("test")
    right = DenseCell(settings, *data).term(method, "obj").argmax(1) == groups % labels.shape[1]
    accuracies = {group: 100 * right[groups == group].mean() for group in set(groups)}
    worst = min(accuracies.values())
    weighted = np.mean([accuracies[group] for group in labels.pairs_of("train") if group in accuracies])
    assert metrics_of(settings, Evaluation("robustness", method), *data) == pytest.approx(
        {
            "avg_acc": 100 * right.mean(),
            "worst_group_acc": worst,
            "gap": 100 * right.mean() - worst,
            "weighted_acc": weighted,
            "mean_group_acc": np.mean([100 * right[groups == group].mean() for group in set(groups)]),
        }
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("whitening", ["none", "paper"])
def test_analysis(geometry, whitening):
    settings, data = settings_of(geometry, whitening=whitening), make_embeddings(make_labels(), geometry)
    oracle = DenseCell(settings, *data)
    space, points, pairs = oracle.space, oracle.points[oracle.train], oracle.labels.pairs_of("train")
    expected = {"variance": (space.length(space.log(space.mean(points, np.ones(len(points))), points)) ** 2).mean()}
    tables = {"pair": np.array([oracle.mean_log(pairs == pair) for pair in np.unique(pairs)])}
    for kind, concepts in zip(("attr", "obj"), np.divmod(np.unique(pairs), 6), strict=True):
        expected[f"variance_{kind}"] = (space.length(oracle.tangent(kind)) ** 2).mean()
        tables[kind] = oracle.tangent(kind)[concepts]
    grams = {name: space.inner((t - t.mean(0))[:, None], (t - t.mean(0))[None]) for name, t in tables.items()}
    for first, second in (("obj", "attr"), ("obj", "pair"), ("attr", "pair")):
        g, h = grams[first], grams[second]
        expected[f"corr_{first}_{second}"] = (g * h).sum() / np.linalg.norm(g) / np.linalg.norm(h)
        p, q = (gram @ np.linalg.pinv(gram, rcond=1e-10) for gram in (g, h))
        squared = np.linalg.eigvalsh(p @ q @ p)
        expected[f"mi_{first}_{second}"] = -0.5 * np.log(1 - squared + 1e-9).sum()
    if geometry == "hyperbolic":
        for kind, members in (("attr", oracle.intrinsic("attr")), ("obj", oracle.intrinsic("obj")), ("pair", points)):
            expected[f"radius_{kind}"] = space.length(space.log(space.origin(10), members)).mean()
    assert metrics_of(settings, Evaluation("analysis"), *data) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("width", [10, 64], ids=["more pairs than dimensions", "fewer"])
def test_mutual_information_is_that_of_scikit_learns_cca_with_the_components_that_exist(width):
    from sklearn.cross_decomposition import CCA

    settings, data = settings_of("euclidean"), make_embeddings(make_labels(), width=width)
    oracle, found = DenseCell(settings, *data), metrics_of(settings, Evaluation("analysis"), *data)
    pairs = oracle.labels.pairs_of("train")
    means = np.array([oracle.mean_log(pairs == pair) for pair in np.unique(pairs)])
    for kind, concepts in zip(("attr", "obj"), np.divmod(np.unique(pairs), 6), strict=True):
        rank = concepts.max()  # one less than the number of concepts, as the table is centred
        first, second = CCA(rank, max_iter=10_000, tol=1e-12).fit_transform(oracle.tangent(kind)[concepts], means)
        correlations = np.diagonal(np.corrcoef(first.T, second.T), rank)
        assert found[f"mi_{kind}_pair"] == pytest.approx(-0.5 * np.log(1 - correlations**2 + 1e-9).sum(), rel=1e-3)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("base_point", ["weighted", "unweighted"])
def test_intrinsic_variances_are_taken_around_the_weighted_mean(geometry, base_point):
    settings = settings_of(geometry, "alignment", base_point=base_point)
    data = make_embeddings(thinned(make_labels(), 0), geometry, scale=0.5)
    oracle, found = (
        DenseCell(settings, *data),
        metrics_of(settings, Evaluation("analysis", intrinsic_variance=True), *data),
    )
    centre = oracle.space.mean(oracle.points[oracle.train], oracle.weights)
    for kind in ("attr", "obj"):
        primitives = oracle.intrinsic(kind)[[rows.any() for rows in oracle.members(kind)]]
        expected = (oracle.space.length(oracle.space.log(centre, primitives)) ** 2).mean()
        assert found.pop(f"variance_{kind}_intrinsic") == pytest.approx(expected, rel=1e-6)
    assert found == metrics_of(settings, Evaluation("analysis"), *data)


@pytest.mark.parametrize("geometry", ["euclidean", "spherical", "hyperbolic"])
def test_cells_leave_the_points_that_they_share_unchanged(geometry):
    embeddings, texts = make_embeddings(make_labels(), "spherical")
    first = Settings(geometry=geometry, weighting="uniform", whitening="paper", shrinkage=0.1, strength=0.5)
    second = first.replace(weighting="alignment", temperature=0.1, base_point="authors", feasibility="primitives")
    methods = [name for name, entry in METHODS.items() if not entry.zero_shot]
    evaluations = [*(Evaluation("czsl", method, "open") for method in methods), Evaluation("analysis")]
    points = CellPoints(first, embeddings, torch.device("cpu"))
    for settings in (first, second):
        shared, own = (evaluate_cell(settings, evaluations, images, texts) for images in (points, embeddings))
        assert [result.metrics for result in shared] == [result.metrics for result in own]
