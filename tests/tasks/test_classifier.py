import copy

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from orchestrator import InputError, PrimitiveClassifier
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.settings import Evaluation, Settings
from tests.support.synthetic import make_embeddings, make_labels

LABELS = make_labels()


def arrays(embeddings, split):
    pairs = np.divmod(LABELS.pairs_of(split), LABELS.shape[1])
    return embeddings.vectors[LABELS.rows(split)], [
        (LABELS.attrs[a], LABELS.objs[o]) for a, o in zip(*pairs, strict=True)
    ]


@pytest.mark.parametrize("method", ["gde_pair", "gde_prim", "int_prim", "gls_pair"])
@pytest.mark.parametrize(
    ("native", "geometry"), [("euclidean", "hyperbolic"), ("hyperbolic", "hyperbolic"), ("hyperbolic", "spherical")]
)
def test_it_predicts_what_a_cell_does_also_from_its_file(tmp_path, method, native, geometry):
    embeddings, texts = make_embeddings(LABELS, native)
    keys = {
        "method": method,
        "geometry": geometry,
        "whitening": "paper",
        "weighting": "uniform",
        "strength": 0.5,
        "curvature": embeddings.curvature,
    }
    (X_val, y_val), (X, y) = arrays(embeddings, "val"), arrays(embeddings, "test")
    model = PrimitiveClassifier(**keys).fit(*arrays(embeddings, "train"), X_val=X_val, y_val=y_val)
    settings = Settings(
        geometry=geometry, weighting="uniform", whitening="paper", base_point="weighted", shrinkage=0.1, strength=0.5
    )
    (result,) = evaluate_cell(settings, [Evaluation("czsl", method, "open")], embeddings, texts)
    seen, y = LABELS.mask("train").ravel()[LABELS.pairs_of("test")], np.array(y)
    s, u = model.score(X[seen], y[seen]), model.score(X[~seen], y[~seen])
    assert 200 * s * u / (s + u) == pytest.approx(result.metrics["hm_val"]) and model.chosen_ == result.chosen

    model.save(tmp_path / "model.safetensors")
    again = PrimitiveClassifier.load(tmp_path / "model.safetensors")
    assert again.predict_top(X, 99) == model.predict_top(X, 99) and len(model.predict_top(X, 99)[0]) == 30
    assert again.get_params().items() >= keys.items()


def test_numbers_are_labels_too():
    X, y = np.eye(4)[[0, 0, 1]] + np.eye(4)[[2, 3, 2]], [(7, 1), (7, 2), (10, 1)]
    assert PrimitiveClassifier(method="gde_pair").fit(X, y).predict([[0, 1, 0, 1]]).tolist() == [[10, 2]]
    mixed = [(str(attr), obj) for attr, obj in y]
    assert PrimitiveClassifier(method="gde_pair").fit(X, mixed).score(X, mixed) == 1


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda X, y: PrimitiveClassifier().predict(X), "call `fit` first"),
        (lambda X, y: PrimitiveClassifier(method="gls").fit(X, y), "Did you mean|Choose from"),
        (lambda X, y: PrimitiveClassifier().set_params(shrink=1), "Did you mean 'shrinkage'"),
        (
            lambda X, y: PrimitiveClassifier(gls_shrinkage=0).fit(X, y),
            "gls_shrinkage must be a number that is above 0 and at most 1",
        ),
        (lambda X, y: PrimitiveClassifier(feasibility="primitives").fit(X[:1], y[:1]), "needs more rows"),
        (lambda X, y: PrimitiveClassifier(method="nope:X").fit(X, y), "cannot import"),
        (lambda X, y: PrimitiveClassifier().fit(X, [(None, "o0"), *y[1:]]), "none missing"),
        (lambda X, y: PrimitiveClassifier().fit(X, y[1:]), "y must hold"),
        (lambda X, y: PrimitiveClassifier().fit(X * np.nan, y), "row 0 of X holds NaN"),
        (lambda X, y: PrimitiveClassifier().fit(X, y).predict(X[:, :3]), "3 features"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(InputError, match=message):
        act(*arrays(make_embeddings(LABELS)[0], "train"))


def test_probabilities_of_pairs_attributes_and_objects():
    embeddings = make_embeddings(LABELS)[0]
    (X_val, y_val), (X, _) = arrays(embeddings, "val"), arrays(embeddings, "test")
    model = PrimitiveClassifier().fit(*arrays(embeddings, "train"), X_val=X_val, y_val=y_val)
    pairs = model.predict_proba(X)
    assert pairs.shape == (len(X), 30) and (model.classes_[pairs.argmax(axis=1)] == model.predict(X)).all()
    np.testing.assert_allclose(pairs.sum(axis=1), 1)
    np.testing.assert_allclose(model.predict_attr_proba(X), pairs.reshape(-1, 5, 6).sum(axis=2))
    np.testing.assert_allclose(model.predict_obj_proba(X), pairs.reshape(-1, 5, 6).sum(axis=1))


@pytest.mark.parametrize("labels", [np.array, list, lambda y: np.array([(int(a[1]), int(o[1])) for a, o in y])])
@pytest.mark.slow
def test_it_works_in_scikit_learns_tools(tmp_path, labels):
    X, y = arrays(make_embeddings(LABELS, noise=0.3)[0], "train")
    grid = {"primitiveclassifier__method": ["gls_pair", "knn"], "primitiveclassifier__knn_k": np.arange(1, 3)}
    pipeline = make_pipeline(StandardScaler(), PrimitiveClassifier())
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X, labels(y))
    assert search.best_score_ > 0.8 and search.predict_proba(X).shape == (len(X), len(search.classes_))
    fitted = search.best_estimator_[-1]
    assert is_classifier(fitted) and fitted.n_features_in_ == X.shape[1]
    assert copy.deepcopy(fitted).predict(X).tolist() == fitted.predict(X).tolist()
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    PrimitiveClassifier(method="knn", knn_k=np.int64(2)).fit(X, y).save(tmp_path / "model")


@pytest.mark.slow
def test_a_grid_search_in_other_processes():
    X, y = arrays(make_embeddings(LABELS, noise=0.3)[0], "train")
    scores = cross_validate(PrimitiveClassifier(), X, y, cv=2, n_jobs=2, return_estimator=True, error_score="raise")
    assert scores["estimator"][0].score(X, y) > 0.8


def test_a_data_frames_headings_are_kept_and_checked(tmp_path):
    import pandas as pd

    frame, labels = pd.DataFrame(np.eye(4) + 1, columns=list("abcd")), [[a, o] for a in "ab" for o in "xy"]
    PrimitiveClassifier(method="int_prim").fit(frame, labels).save(tmp_path / "fit")
    fitted = PrimitiveClassifier.load(tmp_path / "fit")
    assert fitted.feature_names_in_.tolist() == list("abcd") and fitted.predict(frame).tolist() == labels
    for other, words in ((frame[list("badc")], "feature names"), (np.ones((1, 3)), "3 features")):
        with pytest.raises(ValueError, match=words):
            fitted.predict(other)
    assert not hasattr(fitted.fit(frame.to_numpy(), labels), "feature_names_in_")
