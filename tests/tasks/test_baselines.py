"""The baselines, against scikit-learn's estimators on the same features."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier

from tasks.classifier import PrimitiveClassifier
from tasks.datasets.table import TableSpec
from tasks.embeddings import Embeddings
from tasks.encoders.precomputed import EmbeddingFile
from tasks.errors import InputError
from tasks.methods.baselines import LinearProbe, NearestNeighbours, RidgeProbe
from tasks.model.vector_scoring import VectorScoring, evaluate_cell
from tasks.study.settings import Evaluation, Settings
from tests.support.synthetic import make_embeddings, make_labels

LABELS = make_labels(most=12)
EMBEDDINGS, _ = make_embeddings(LABELS)


def settings(weighting="uniform", geometry="euclidean"):
    return Settings(geometry=geometry, weighting=weighting, base_point="weighted")


@pytest.fixture(params=["uniform", "sample"])
def problem(request):
    """The cell's data, and the standardised training and test features, weights and labels for scikit-learn."""
    data = VectorScoring(settings(request.param), EMBEDDINGS, {}).data
    train, test = (data.points(split).numpy() for split in ("train", "test"))
    mean = train.mean(axis=0)
    scale = np.sqrt(np.square(train - mean).sum(axis=1).mean())
    weights = data.primitives.weights.numpy()
    return (
        data,
        (train - mean) / scale,
        (test - mean) / scale,
        weights / weights.sum(),
        np.divmod(LABELS.pairs_of("train"), 6),
    )


@pytest.mark.parametrize("penalty", [1e-4, 1e-2])
def test_the_linear_probe_is_logistic_regression(problem, penalty):
    data, train, test, weights, labels = problem
    found = LinearProbe.fit(data, linear_penalty=penalty).concept_scores(data.points("test"))
    for ours, own in zip(found, labels, strict=True):
        theirs = LogisticRegression(C=1 / penalty, tol=1e-10, max_iter=10_000).fit(train, own, weights)
        assert ours.exp().numpy() == pytest.approx(theirs.predict_proba(test), abs=1e-3)


def test_the_ridge_probe_is_ridge_regression(problem):
    data, train, test, weights, labels = problem
    found = RidgeProbe.fit(data, ridge_penalty=0.3).concept_scores(data.points("test"))
    alpha = 0.3 * np.trace(np.cov(train.T, aweights=weights, ddof=0)) / train.shape[1]
    for ours, own in zip(found, labels, strict=True):
        theirs = Ridge(alpha).fit(train, np.eye(own.max() + 1)[own], weights)
        assert ours.numpy() == pytest.approx(theirs.predict(test), abs=1e-5)


@pytest.mark.parametrize("problem", ["sample"], indirect=True)
def test_knn_is_the_log_of_a_smoothed_vote_weighted_by_similarity(problem):
    data, train, test, _, labels = problem
    found = NearestNeighbours.fit(data, knn_k=7).concept_scores(data.points("test"))
    for ours, own in zip(found, labels, strict=True):
        theirs = KNeighborsClassifier(7, metric="cosine", weights=lambda distances: 1 - distances).fit(train, own)
        assert ours.numpy() == pytest.approx(np.log(theirs.predict_proba(test) + 1 / 7), abs=2e-4)


@pytest.mark.parametrize("problem", ["sample"], indirect=True)
def test_knn_of_an_older_fitted_file_still_scores_by_the_shares_of_the_vote(problem):
    data, train, test, _, labels = problem
    tensors = NearestNeighbours.fit(data, knn_k=7).tensors()
    del tensors["smoothing"]
    found = NearestNeighbours.from_tensors(data.geometry, data.geometry, tensors).concept_scores(data.points("test"))
    for ours, own in zip(found, labels, strict=True):
        theirs = KNeighborsClassifier(7, metric="cosine", weights=lambda distances: 1 - distances).fit(train, own)
        assert ours.numpy() == pytest.approx(theirs.predict_proba(test), abs=2e-4)


@pytest.mark.parametrize("method", ["linear_probe", "ridge_probe", "knn"])
@pytest.mark.parametrize("geometry", ["spherical", "hyperbolic"])
def test_a_baseline_is_tuned_saved_and_loaded(tmp_path, method, geometry):
    names = np.array(list(map(LABELS.names_of, LABELS.pairs)))
    (x, y), (x_val, y_val) = ((EMBEDDINGS.vectors[rows], names[rows]) for rows in map(LABELS.rows, ("train", "val")))
    fitted = PrimitiveClassifier(method=method, geometry=geometry).fit(x, y, X_val=x_val, y_val=y_val)
    fitted.save(tmp_path / "m")
    assert len(fitted.chosen_) == 1 and fitted.score(x_val, y_val) > 0.3
    assert PrimitiveClassifier.load(tmp_path / "m").predict_top(x_val) == fitted.predict_top(x_val)


class Never:
    """Scores by the primitives, and rules out the first object."""

    value = -torch.inf

    def fit(self, primitives):
        self.shape = primitives.shape

    def concept_scores(self, points, kind):
        scores = points[:, : self.shape[kind == "obj"]].clone()
        if kind == "obj":
            scores[:, 0] = self.value
        return scores


class Unlikely(Never):
    value = -1e4


class NeverPairs:
    def fit(self, primitives):
        self.parts = Never()
        self.parts.fit(primitives)

    def pair_scores(self, points):
        return self.parts.concept_scores(points, "attr")[:, :, None] + self.parts.concept_scores(points, "obj")[:, None]


class Undefined(Never):
    value = torch.nan


@pytest.mark.parametrize(("task", "world", "metric"), [("czsl", "open", "hm_exact"), ("robustness", None, "avg_acc")])
def test_a_plugin_may_rule_pairs_out(task, world, metric):
    def measure(plugin):
        return evaluate_cell(settings(), [Evaluation(task, f"{__name__}:{plugin}", world)], EMBEDDINGS, {})[0].metrics

    assert measure("Never") == pytest.approx(measure("NeverPairs"))
    assert measure("Never")[metric] == pytest.approx(measure("Unlikely")[metric])
    with pytest.raises(InputError, match="NaN"):
        measure("Undefined")


@pytest.mark.parametrize(("method", "expected"), [("linear_probe", 36.5), ("ridge_probe", 39.1)])
@pytest.mark.slow
def test_the_probes_on_real_embeddings(reference, method, expected):
    manifest = TableSpec(format="table", path=str(reference / "data/fashion/labels.csv")).load()
    vectors = EmbeddingFile(reference / "data/fashion/dinov2-small.npz").images(manifest.images)
    embeddings = Embeddings(manifest.labels, vectors, "euclidean")
    (result,) = evaluate_cell(settings(), [Evaluation("czsl", method, "open")], embeddings, {})
    assert result.metrics["hm_exact"] > expected - 2
