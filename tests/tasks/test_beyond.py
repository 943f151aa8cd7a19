"""What goes beyond the paper, against the dense oracle."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.datasets.labels import Labels, draw_few_shots
from tasks.embeddings import Embeddings
from tasks.model.fitted_model import FittedModel, fitted_bytes
from tasks.model.vector_scoring import VectorScoring, evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.settings import Evaluation, Settings
from tests.support.dense import DenseCell, dense_metrics
from tests.support.synthetic import make_embeddings, make_labels, observed

SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)
SCALE_FREE = ("seen", "unseen", "pair_acc", "attr_acc", "obj_acc", "hm_exact", "auc_exact", "hm_field")


def plain(geometry="euclidean", weighting="uniform", **others):
    return Settings(
        geometry=geometry, weighting=weighting, whitening="none", base_point="weighted", temperature=0.09, **others
    )


def result_of(chosen, method, data, task="czsl", **others):
    return evaluate_cell(chosen, [Evaluation(task, method, "open" if task == "czsl" else None, **others)], *data)[0]


def oracle_metrics(scores, labels):
    return dense_metrics(scores, labels.pairs_of("test"), labels.mask("train").ravel(), labels.shape[1])


def assert_same(result, expected):
    assert {name: result.metrics[name] for name in SCALE_FREE} == pytest.approx(
        {name: expected[name] for name in SCALE_FREE}
    )


def with_splits(data, places):
    embeddings, texts = data
    return replace(
        embeddings, labels=replace(embeddings.labels, splits=np.int8(places)[embeddings.labels.splits])
    ), texts


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("weighting", ["alignment", "uniform", "sample"])
def test_least_squares_and_its_object_term(geometry, weighting):
    data = make_embeddings(labels := make_labels(1), geometry, noise=1.5)
    chosen = plain(geometry, weighting, gls_shrinkage=0.2)
    pairs, objects = DenseCell(chosen, *data).least_squares(0.2)
    if weighting == "sample":
        pairs += np.log(np.outer(*map(np.bincount, labels.shape.split(labels.pairs_of("train"))))).ravel()
    assert_same(result_of(chosen, "gls_pair", data), oracle_metrics(pairs, labels))
    summary = observed(chosen, Evaluation("czsl", "gls_pair", "open"), *data)
    lead = pairs[:, labels.mask("train").ravel()].max(1) - pairs[np.arange(len(pairs)), labels.pairs_of("test")]
    np.testing.assert_allclose(summary.seen_scores[:, 0] - summary.true_scores, lead, atol=1e-3)
    right = objects.argmax(1) == labels.pairs_of("test") % labels.shape[1]
    assert result_of(chosen, "gls_pair", data, "robustness").metrics["avg_acc"] == pytest.approx(100 * right.mean())


@pytest.mark.parametrize("seed", range(4))
def test_its_shrinkage_is_the_best_on_validation_images(seed):
    data = make_embeddings(make_labels(seed, 7, 7), seed=seed, width=30, noise=3)
    oracle = DenseCell(plain(), *with_splits(data, [0, 2, 1]))
    values = [
        round(oracle_metrics(oracle.least_squares(share)[0], oracle.labels)["auc_exact"], 9) for share in SHRINKAGES
    ]
    assert values[SHRINKAGES.index(result_of(plain(), "gls_pair", data).chosen["gls_shrinkage"])] == max(values)


def test_without_validation_images_more_training_images_shrink_less():
    def shrinkage(most):
        data = with_splits(make_embeddings(make_labels(most=most), width=30), [0, 2, 2])
        return VectorScoring(plain(), *data).fallback_settings(Evaluation("czsl", "gls_pair", "open"))["gls_shrinkage"]

    assert 0.01 <= shrinkage(200) < shrinkage(40) < shrinkage(10) <= 1


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("method", ["zs_pair", "zs_prim", "gde_pair", "int_prim"])
def test_feasibility_with_the_threshold_that_is_best_on_validation_images(geometry, method):
    labels = make_labels(2, 7, 7)
    # Half of the unseen pairs have no image, so filtering can help.
    labels = labels.select(np.flatnonzero(labels.mask("train").ravel()[labels.pairs] | (labels.pairs % 2 == 0)))
    data, seen = make_embeddings(labels, geometry, noise=2), labels.mask("train").ravel()
    feasibility = DenseCell(plain(geometry), *data).feasibility().ravel()

    def metrics(threshold, places):
        oracle = DenseCell(plain(geometry), *with_splits(data, places))
        kept = seen | (feasibility >= threshold - 1e-9)
        return oracle_metrics(np.where(kept, oracle.scores(method, "open"), -np.inf), oracle.labels)

    chosen = Settings(geometry=geometry) if method.startswith("zs") else plain(geometry)
    result = result_of(chosen.replace(feasibility="primitives"), method, data)
    threshold = result.chosen["feasibility_threshold"]
    best = max(metrics(value, [0, 2, 1])["auc_exact"] for value in feasibility[~seen])
    assert metrics(threshold, [0, 2, 1])["auc_exact"] == pytest.approx(best)
    assert_same(result, metrics(threshold, [0, 1, 2]))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_primitives_from_the_prompts_of_all_pairs(geometry):
    embeddings, texts = make_embeddings(labels := make_labels(), geometry)
    rows, count = labels.rows("test"), len(texts["pair"].numbers)
    as_images = Labels(
        labels.attrs, labels.objs, np.append(range(count), labels.pairs[rows]), np.int8([0] * count + [2] * len(rows))
    )
    vectors = np.vstack([texts["pair"].vectors, embeddings.vectors[rows]])
    oracle = DenseCell(plain(geometry), Embeddings(as_images, vectors, geometry, embeddings.curvature), texts)
    for method in ("gde_pair", "gde_prim", "int_prim"):
        result = result_of(plain(geometry, source="texts"), method, (embeddings, texts))
        assert_same(result, oracle_metrics(oracle.scores(method, "open"), labels))


@given(seed=st.integers(0, 1000), shots=st.integers(1, 5))
@settings(max_examples=15)
def test_few_shots_are_a_nested_sample_of_each_pair(seed, shots):
    embeddings, texts = make_embeddings(labels := make_labels())
    few, more = (
        draw_few_shots(labels, {"shots": shots, "seed": seed}),
        draw_few_shots(labels, {"shots": shots + 1, "seed": seed}),
    )
    assert (np.bincount(few.pairs_of("train")) == np.minimum(np.bincount(labels.pairs_of("train")), shots)).all()
    assert (
        set(few.rows("train")) <= set(more.rows("train"))
        and (few.splits != draw_few_shots(labels, {"shots": shots, "seed": seed + 1}).splits).any()
    )
    kept, whitened = (
        np.flatnonzero(few.splits >= 0),
        Settings(
            geometry="spherical",
            weighting="sample",
            whitening="paper",
            base_point="weighted",
            shrinkage=0.1,
            strength=0.5,
        ),
    )
    smaller = replace(embeddings, labels=labels.select(kept), vectors=embeddings.vectors[kept])
    found = result_of(whitened.replace(shots=shots, seed=seed), "gde_pair", (embeddings, texts))
    assert found.metrics == result_of(whitened, "gde_pair", (smaller, texts)).metrics


@pytest.mark.parametrize("method", ["gde_pair", "int_prim"])
@pytest.mark.parametrize("k", [2, 3])
def test_several_guesses(method, k):
    data = make_embeddings(labels := make_labels(3), noise=2.5)
    scores, true, seen = (
        DenseCell(plain(), *data).scores(method, "open"),
        labels.pairs_of("test"),
        labels.mask("train").ravel(),
    )

    def accuracies(bias):
        right = (np.argsort(-(scores + bias * ~seen))[:, :k] == true[:, None]).any(axis=1)
        return 100 * np.array([right[seen[true]].mean(), right[~seen[true]].mean(), right.mean()])

    found = result_of(plain(), method, data, top_k=(k,)).metrics
    turns = np.unique([np.subtract.outer(np.sort(row[seen])[-k:], np.sort(row[~seen])[-k:]) for row in scores])
    s, u, _ = np.array([accuracies(bias) for bias in [-9, *(turns[1:] + turns[:-1]) / 2, 9]]).T
    assert [found[f"{name}@{k}"] for name in ("seen", "unseen", "pair_acc", "hm_exact", "auc_exact")] == pytest.approx(
        [s[0], u[-1], accuracies(0)[2], (2 * s * u / (s + u)).max(), np.trapezoid(s, u) / 100]
    )
    assert found.items() >= result_of(plain(), method, data).metrics.items()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("method", ["gde_pair", "gde_prim", "int_prim", "gls_pair"])
def test_test_labels_and_images_change_nothing_that_is_fitted_or_chosen(geometry, method):
    embeddings, texts = make_embeddings(labels := make_labels(4, 7, 7), noise=2)
    chosen = Settings(
        geometry=geometry,
        weighting="alignment",
        whitening="paper",
        base_point="weighted",
        temperature=0.09,
        shrinkage=0.1,
        strength=0.5,
        feasibility="primitives",
        shots=3,
        seed=0,
    )

    def fitted(own):
        model = FittedModel.fit(chosen, Evaluation("czsl", method, "open"), own, texts)
        return model.about, safetensors.torch.load(fitted_bytes(model))

    rows, pairs, vectors = labels.rows("test"), labels.pairs.copy(), embeddings.vectors.copy()
    pairs[rows], vectors[rows] = np.random.default_rng(0).permutation(pairs[rows]), -3 * vectors[rows]
    (about, tensors), (other, others) = (
        fitted(embeddings),
        fitted(replace(embeddings, labels=replace(labels, pairs=pairs), vectors=vectors)),
    )
    assert about == other and about["bias"] is not None and "feasibility_threshold" in about["chosen"]
    torch.testing.assert_close(tensors, others, rtol=0, atol=0)
