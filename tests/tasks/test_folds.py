"""Choosing settings without a validation split, and within a few-shot budget."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import PrimitiveClassifier
from tasks.datasets.labels import Labels
from tasks.model.estimator import draw_folds
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.settings import Evaluation, Settings
from tests.support.synthetic import make_embeddings, make_labels

PLAIN = Settings(geometry="euclidean", weighting="uniform", whitening="none", base_point="weighted")


@given(seed=st.integers(0, 10**6), with_pairs=st.booleans(), in_clusters=st.booleans())
def test_a_fold_holds_out_only_training_images_and_splits_no_cluster(seed, with_pairs, in_clusters):
    labels = make_labels(seed)
    clusters = np.random.default_rng(seed).integers(len(labels.pairs) // 2, size=len(labels.pairs))
    labels = replace(labels, clusters=clusters if in_clusters else None)
    folds, seen = list(draw_folds(labels, with_pairs=with_pairs)), labels.mask("train")
    assert folds
    for fold in folds:
        train, val = fold.rows("train"), fold.rows("val")
        assert {*train, *val} <= set(labels.rows("train")) and not len(fold.rows("test"))
        if in_clusters:
            assert set(clusters[train]).isdisjoint(clusters[val])
        else:
            assert len(train) + len(val) == len(labels.rows("train")) and fold.untrained()[:2] == ([], [])
            assert (seen & ~fold.mask("train")).sum() == (2 if with_pairs else 0)


@pytest.mark.parametrize(
    ("settings", "unread"),
    [
        (PLAIN.replace(shots=2, seed=0, feasibility="primitives"), ["val", "test"]),
        (PLAIN.replace(feasibility="primitives"), ["test"]),
    ],
    ids=["few shots", "no val"],
)
def test_no_choice_depends_on_an_image_outside_the_budget(settings, unread):
    labels = make_labels()
    if "val" not in unread:
        labels = replace(labels, splits=np.where(labels.splits == 1, 2, labels.splits).astype(np.int8))
    embeddings, texts = make_embeddings(labels)
    others = np.setdiff1d(np.arange(len(labels.pairs)), settings.select_images(labels).rows("train"))
    changed = embeddings.vectors.copy()
    changed[others] = changed[others[::-1]]

    def choices(vectors):
        (result,) = evaluate_cell(
            settings, [Evaluation("czsl", "gls_pair", "open")], replace(embeddings, vectors=vectors), texts
        )
        return result.chosen | {"bias": float(np.load(io.BytesIO(result.outcomes))["bias"])}

    assert choices(changed) == choices(embeddings.vectors) and np.isfinite(choices(changed)["bias"])


@pytest.mark.parametrize("method", ["gde_pair", "gls_pair", "ridge_probe"])
def test_fitted_on_training_images_alone_it_finds_unseen_pairs_and_knows_how_often(method):
    random, (attrs, objs) = np.random.default_rng(0), np.divmod(np.arange(144).repeat(16), 12)
    own = random.normal(size=(12, 12, 40))  # what a pair has besides its concepts, and a fit can memorise
    vectors = (
        np.eye(40)[attrs] + np.eye(40)[12 + objs] + 0.25 * own[attrs, objs] + 0.25 * random.normal(size=(2304, 40))
    )
    names, is_unseen = np.stack([attrs, objs], axis=1), (attrs + objs) % 4 == 0
    is_new = is_unseen | (np.arange(2304) % 16 < 5)
    model = PrimitiveClassifier(method=method, geometry="euclidean").fit(vectors[~is_new], names[~is_new])
    right = (model.predict(vectors) == names).all(axis=1)
    assert model.predict_proba(vectors[is_new]).max(axis=1).mean() == pytest.approx(right[is_new].mean(), abs=0.1)
    unbiased = np.array([best[:2] for (best,) in model.fitted_.with_bias(0).guesses(vectors.astype("f4"), 1)])
    assert right[is_unseen].mean() > (unbiased == names).all(axis=1)[is_unseen].mean() + 0.05


def test_a_full_grid_holds_out_no_pair_and_gets_no_bias():
    labels = Labels.from_names([*"aabb"] * 6, [*"xyxy"] * 6, ["train"] * 24)
    names = list(map(labels.names_of, labels.pairs))
    model = PrimitiveClassifier().fit(make_embeddings(labels)[0].vectors, names)
    assert model.bias_ is None and model.fitted_.is_calibrated


@pytest.mark.parametrize("sites", [2, 5, 10])
def test_groups_that_each_show_every_pair_are_held_out_in_turn(sites):
    labels = Labels(tuple("abc"), tuple("wxyz"), np.arange(11).repeat(100), np.zeros(1100, np.int8))
    clusters = np.random.default_rng(0).integers(sites, size=1100)
    folds = list(draw_folds(replace(labels, clusters=clusters), with_pairs=True))
    assert {site for fold in folds for site in clusters[fold.rows("val")]} == set(range(sites))
    assert all(fold.counts("val")[1:] == (10, 1) for fold in folds)
