import numpy as np
import pytest

from orchestrator import InputError, PrimitiveClassifier
from tasks.model.evaluate import evaluate_cell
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
        (lambda X, y: PrimitiveClassifier(feasibility="primitives").fit(X, y), "needs X_val"),
        (lambda X, y: PrimitiveClassifier(method="nope:X").fit(X, y), "cannot import"),
        (lambda X, y: PrimitiveClassifier().fit(X, [(None, "o0"), *y[1:]]), "none missing"),
        (lambda X, y: PrimitiveClassifier().fit(X, y[1:]), "y must hold"),
        (lambda X, y: PrimitiveClassifier().fit(X * np.nan, y), "row 0 of X holds NaN"),
        (lambda X, y: PrimitiveClassifier().fit(X, y).predict(X[:, :3]), "3 wide"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(InputError, match=message):
        act(*arrays(make_embeddings(LABELS)[0], "train"))
