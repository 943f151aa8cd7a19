"""Which weights a method has by default, and the weightings and priors that need no group labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from orchestrator import InputError, PrimitiveClassifier
from tasks.datasets.labels import Labels
from tasks.embeddings import Embeddings, TextTable
from tasks.model.vector_scoring import VectorScoring, evaluate_cell
from tasks.study.settings import Evaluation, Settings
from tests.support.synthetic import make_embeddings, make_labels


def settings_with(**values):
    return Settings(geometry="euclidean", base_point="weighted", **values)


def training_set(seed, **values):
    return VectorScoring(settings_with(**values), *make_embeddings(make_labels(seed), seed=seed)).data


@pytest.mark.parametrize("seed", range(3))
def test_class_weights_give_each_object_the_same_mass(seed):
    primitives = training_set(seed, weighting="class").primitives
    objects = primitives.concepts("obj", primitives.pairs)
    torch.testing.assert_close(primitives.weights, 1 / torch.bincount(objects)[objects].double())
    torch.testing.assert_close(
        training_set(seed, weighting="afr", afr_gamma=0.0, linear_penalty=0.01).primitives.weights, primitives.weights
    )


@pytest.mark.parametrize("seed", range(3))
def test_afr_weights_are_those_of_its_definition(seed):
    primitives = training_set(seed, weighting="afr", afr_gamma=4.0, linear_penalty=0.01).primitives
    points, objects = primitives.points.numpy(), primitives.concepts("obj", primitives.pairs).numpy()
    points = (points - points.mean(axis=0)) / points.var(axis=0).sum() ** 0.5
    probe = LogisticRegression(C=1 / (0.01 * len(points)), tol=1e-10).fit(points, objects)
    masses = np.exp(-4 * probe.predict_proba(points)[np.arange(len(points)), objects])
    np.testing.assert_allclose(primitives.weights, masses / np.bincount(objects, masses)[objects], rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_gls_pair_adds_the_log_prior_to_pairs_under_sample_weights_alone(seed):
    def fitted(weighting):
        scoring = VectorScoring(settings_with(weighting=weighting), *make_embeddings(labels, seed=seed))
        return scoring.fit(Evaluation("czsl", "gls_pair", "open"), {"gls_shrinkage": 0.3}), scoring.data.points("test")

    def scores(method):
        return method.scorer(points).blocks(torch.ones(labels.shape, dtype=torch.bool))(slice(None)).flatten(1).double()

    labels = make_labels(seed)
    method, points = fitted("sample")
    attrs, objs = (np.bincount(part) / len(part) for part in labels.shape.split(labels.pairs_of("train")))
    without = replace(method, priors=None)
    priors = np.log(np.outer(attrs, objs)).reshape(1, -1).repeat(len(points), axis=0)
    np.testing.assert_allclose(scores(method) - scores(without), priors, atol=1e-4)
    torch.testing.assert_close(method.object_scores(points), without.object_scores(points))
    assert fitted("uniform")[0].priors is None and fitted("class")[0].priors is None


@pytest.mark.parametrize(("method", "weighting"), [("gls_pair", "sample"), ("knn", "sample"), ("gde_pair", "uniform")])
def test_the_classifier_has_each_methods_usual_weights_and_saves_them(method, weighting, tmp_path):
    embeddings, _ = make_embeddings(labels := make_labels())
    rows = labels.rows("train")
    data = embeddings.vectors[rows], list(map(labels.names_of, labels.pairs[rows]))
    PrimitiveClassifier(method=method).fit(*data).save(tmp_path / "fit.safetensors")
    loaded = PrimitiveClassifier.load(tmp_path / "fit.safetensors")
    named = PrimitiveClassifier(method=method, weighting=weighting).fit(*data)
    assert loaded.weighting == weighting
    np.testing.assert_allclose(loaded.predict_proba(embeddings.vectors), named.predict_proba(embeddings.vectors))
    with pytest.raises(InputError, match="afr_gamma"):
        PrimitiveClassifier(method=method, weighting="afr").fit(*data)


@pytest.mark.parametrize(("clutter", "text_is_right"), [(2.0, True), (0.3, False)])
@pytest.mark.slow
def test_with_one_shot_fused_pair_keeps_up_with_its_better_part(clutter, text_is_right):
    """The images are their prompts plus clutter, in directions that no prompt has."""
    random, grid = np.random.default_rng(0), [(attr, obj) for attr in range(4) for obj in range(4)]
    rows = [(f"a{a}", f"o{o}", s) for a, o in grid for s in ["test"] * 10 + ["train"] * 3 * bool((a + o) % 4)]
    labels = Labels.from_names(*zip(*rows, strict=True))
    prompts = np.array([np.eye(24)[attr] + np.eye(24)[4 + obj] for attr, obj in grid], np.float32)
    noise = random.normal(size=(len(rows), 24)) * np.repeat([0.15, clutter], [8, 16])
    embeddings = Embeddings(labels, (prompts[labels.pairs] + noise).astype(np.float32), "euclidean")
    texts = {"pair": TextTable(np.arange(16), prompts if text_is_right else random.permutation(prompts))}

    def mean_hm(text_share):
        cells = (settings_with(weighting="sample", shots=1, seed=seed, text_share=text_share) for seed in range(5))
        results = (evaluate_cell(cell, [Evaluation("czsl", "fused_pair", "open")], embeddings, texts) for cell in cells)
        return np.mean([result.metrics["hm_exact"] for (result,) in results])

    parts = mean_hm(0.0), mean_hm(1.0)
    assert abs(parts[0] - parts[1]) > 30 and mean_hm(None) > max(parts) - 3
