"""Fitting on inner layers, `fused_pair`, and probabilities, each against its definition written out densely."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tasks.datasets.labels import Labels
from tasks.embeddings import Embeddings
from tasks.model.fitted_model import FittedModel, fitted_bytes, load_fitted
from tasks.model.vector_scoring import VectorScoring, evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation, Settings
from tests.support.synthetic import make_embeddings, make_labels

LABELS = make_labels()
FITTED = [name for name, entry in METHODS.items() if not entry.prompts]


def layered(native="euclidean", labels=LABELS, seed=0):
    embeddings, texts = make_embeddings(labels, native, seed)
    layers = {n: make_embeddings(labels, seed=seed + n, width=4 + n, scale=n)[0].vectors for n in (2, 5)}
    return replace(embeddings, layers=layers), texts


def cell(geometry="euclidean", **others):
    usual = {"weighting": "uniform", "whitening": "none", "base_point": "weighted"}
    return Settings(geometry=geometry, **usual | others)


def czsl(method, world="open"):
    return Evaluation("czsl", method, world)


def dense_scores(settings, method, embeddings, texts, split, **hyperparameters):
    scoring = VectorScoring(settings, embeddings, texts)
    fitted, everything = scoring.fit(czsl(method), hyperparameters), torch.ones(LABELS.shape, dtype=torch.bool)
    points = scoring.points(split, czsl(method))
    return fitted.scorer(points).blocks(everything)(slice(0, len(points))).flatten(1).double().numpy()


def side_by_side(model, embeddings, split):
    return np.hstack([embeddings.part(name) for name in model.parts])[embeddings.labels.rows(split)]


@pytest.mark.parametrize("native", GEOMETRIES)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_layer_is_fitted_like_the_output_of_a_euclidean_model(native, geometry):
    embeddings, texts = layered(native)
    evaluations = [*map(czsl, ("gde_pair", "gls_pair")), Evaluation("analysis")]
    found = evaluate_cell(cell(geometry, features="layer_5"), evaluations, embeddings, texts)
    expected = evaluate_cell(cell(geometry), evaluations, Embeddings(LABELS, embeddings.layers[5], "euclidean"), {})
    assert [result.metrics for result in found] == [pytest.approx(result.metrics) for result in expected]


@pytest.mark.parametrize("native", ["spherical", "hyperbolic"])
def test_all_joins_unit_parts_that_are_centred_and_scaled_on_the_training_images(native):
    (embeddings, texts), parts = layered(native), []
    settings = cell(features="all", shots=2, seed=0)
    train = settings.select_images(LABELS).rows("train")
    for part in (embeddings.layers[2], embeddings.layers[5], embeddings.vectors):
        part = part / np.linalg.norm(part.astype(float), axis=1, keepdims=True)
        part -= part[train].mean(axis=0)
        parts.append(part / np.sqrt((part[train] ** 2).sum(axis=1).mean()))
    found = VectorScoring(settings, embeddings, texts).data.points("test")
    np.testing.assert_allclose(found, np.hstack(parts)[LABELS.rows("test")], atol=1e-9)


def test_alignment_weights_read_the_output_whatever_the_features():
    data, aligned = layered("hyperbolic"), cell("spherical", weighting="alignment", temperature=0.1)
    weights = [VectorScoring(aligned.replace(features=f), *data).data.primitives.weights for f in (None, "layer_2")]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("native", "settings"),
    [
        ("spherical", cell("spherical")),
        ("hyperbolic", cell("spherical", whitening="paper", shrinkage=0.1, strength=0.5)),
        ("hyperbolic", cell(features="all", shots=1, seed=0)),
        ("euclidean", cell("hyperbolic", features="layer_2")),
    ],
)
def test_fused_pair_is_the_mix_of_its_standardised_parts(native, settings, seed):
    data = layered(native, seed=seed)
    zero_shot = Settings(geometry=native, shots=settings["shots"], seed=settings["seed"])

    def standardised(own, method, **hyperparameters):
        train, test = (dense_scores(own, method, *data, split, **hyperparameters) for split in ("train", "test"))
        return test / (train - train.mean(axis=1, keepdims=True)).std()

    visual, text = standardised(settings, "gls_pair", gls_shrinkage=0.3), standardised(zero_shot, "zs_pair")
    for share in (0, 0.3, 1):
        found = dense_scores(settings, "fused_pair", *data, "test", gls_shrinkage=0.3, text_share=share)
        np.testing.assert_allclose(found, (1 - share) * visual + share * text, rtol=1e-4, atol=1e-4)


def test_the_text_share_is_chosen_on_validation_images_or_else_starts_from_the_number_of_shots():
    (embeddings, texts), whole = layered(), cell()
    fused, visual = evaluate_cell(whole, [czsl("fused_pair"), czsl("gls_pair")], embeddings, texts, split="val")
    assert fused.chosen["gls_shrinkage"] == visual.chosen["gls_shrinkage"]
    given = [whole.replace(text_share=step / 10, **visual.chosen) for step in range(11)]
    aucs = [evaluate_cell(own, [czsl("fused_pair")], embeddings, texts, split="val")[0] for own in given]
    gains = [result.metrics["auc_exact"] - aucs[0].metrics["auc_exact"] for result in aucs]
    assert fused.chosen["text_share"] == (np.argmax(gains) / 10 if max(gains) >= 1 else 0)
    scorings = [VectorScoring(settings, embeddings, texts) for settings in (cell(shots=1, seed=0), whole)]
    shares = [scoring.fallback_settings(czsl("fused_pair"))["text_share"] for scoring in scorings]
    assert 0 < shares[1] < shares[0] < 1


@pytest.mark.parametrize(
    ("method", "settings"),
    [(method, cell(features="all")) for method in [*FITTED, "fused_pair"]]
    + [("fused_pair", cell("spherical", features=features)) for features in (None, "layer_5")]
    + [(method, Settings(geometry="hyperbolic")) for method in ("zs_pair", "zs_prim")],
)
@pytest.mark.parametrize("world", ["open", "closed"])
def test_a_saved_model_predicts_what_its_cell_does_with_matching_probabilities(tmp_path, method, settings, world):
    embeddings, texts = layered("hyperbolic")
    (tmp_path / "model").write_bytes(fitted_bytes(FittedModel.fit(settings, czsl(method, world), embeddings, texts)))
    model = load_fitted(tmp_path / "model")
    vectors = side_by_side(model, embeddings, "test")
    (result,) = evaluate_cell(settings, [czsl(method, world)], embeddings, texts)
    truths = list(map(LABELS.names_of, LABELS.pairs_of("test")))
    hits = [best[:2] == truth for (best,), truth in zip(model.with_bias(0).guesses(vectors, 1), truths, strict=True)]
    assert 100 * np.mean(hits) == pytest.approx(result.metrics["pair_acc"])

    (block,), guesses = model.probabilities(vectors), model.guesses(vectors, 99)
    scores, (temperature, tail) = (
        np.array([[guess.score for guess in own] for own in guesses]),
        model.about["calibration"],
    )
    expected = softmax(-tail * np.log1p((scores[:, :1] - scores) / temperature / tail), axis=1)
    np.testing.assert_allclose(np.sort(block.classes)[:, ::-1], expected, atol=1e-4)
    for marginal, concepts in zip(block[2:], np.divmod(model.classes.numpy(), LABELS.shape[1]), strict=True):
        np.testing.assert_allclose(marginal[:, 1], block.classes[:, concepts == 1].sum(axis=1), atol=1e-12)

    for row, predictions in enumerate(model.predictions(vectors, 3)):
        assert [each[0][:3] for each in predictions] == [guess[:3] for guess in guesses[row][:3]]
        for rank, (guess, *shares) in enumerate(predictions):
            attr, obj = LABELS.attrs.index(guess.attr), LABELS.objs.index(guess.obj)
            assert guess.score == pytest.approx(scores[row, rank], abs=1e-5)
            assert shares == pytest.approx(
                [np.sort(block.classes[row])[-1 - rank], float(block.attrs[row, attr]), float(block.objs[row, obj])]
            )


@pytest.mark.parametrize("task", ["czsl", "robustness"])
@pytest.mark.parametrize("method", ["gls_pair", "int_prim", "ridge_probe"])
def test_probabilities_are_calibrated_on_new_images(task, method):
    random = np.random.default_rng(0)
    attrs, objs, splits = (random.choice(list(names), 9000) for names in ("abcd", "wxyz", ("train", "val", "test")))
    labels = Labels.from_names(attrs.tolist(), objs.tolist(), splits.tolist())
    embeddings, texts = make_embeddings(labels, noise=2.5)
    model = FittedModel.fit(cell(), Evaluation(task, method, "open" if task == "czsl" else None), embeddings, texts)
    shares = np.concatenate([block.classes for block in model.probabilities(side_by_side(model, embeddings, "test"))])
    right = model.classes.numpy()[shares.argmax(axis=1)] == labels.pairs_of("test") % len(model.classes)
    assert model.is_calibrated and 0.2 < right.mean() < 0.95
    for part in np.array_split(np.argsort(shares.max(axis=1)), 4):
        assert shares[part].max(axis=1).mean() == pytest.approx(right[part].mean(), abs=0.06)


def test_flawless_validation_images_do_not_make_it_certain():
    embeddings, texts = make_embeddings(LABELS, noise=0.01)
    model = FittedModel.fit(cell(), czsl("gls_pair"), embeddings, texts)
    (block,) = model.probabilities(side_by_side(model, embeddings, "test"))
    assert 0.5 < block.classes.amax(dim=1).mean() < 0.999


def test_a_sample_of_the_distant_pairs_gives_the_calibration_of_all(monkeypatch):
    embeddings, texts = make_embeddings(make_labels(attrs=20, objs=20, most=3))
    exact = FittedModel.fit(cell(), czsl("gls_pair"), embeddings, texts).about["calibration"]
    monkeypatch.setattr("tasks.model.probabilities._NEAREST", 80)
    sampled = FittedModel.fit(cell(), czsl("gls_pair"), embeddings, texts).about["calibration"]
    assert sampled != exact and sampled.temperature == pytest.approx(exact.temperature, rel=0.05)


@pytest.mark.parametrize("world", ["open", "closed"])
@pytest.mark.parametrize("share", [0.0, 0.4])
def test_a_concept_with_no_training_image_wins_exactly_where_the_text_alone_picks_it(tmp_path, world, share):
    is_new = LABELS.pairs // LABELS.shape[1] == 0
    labels = replace(LABELS, splits=np.where(is_new, 2, LABELS.splits).astype(np.int8))
    embeddings, texts = make_embeddings(labels, noise=0.4)
    vectors, settings = embeddings.vectors[labels.rows("test")], cell(text_share=share)
    fused = FittedModel.fit(settings, czsl("fused_pair", world), embeddings, texts)
    (tmp_path / "fit").write_bytes(fitted_bytes(fused))
    text = FittedModel.fit(Settings(geometry="euclidean"), czsl("zs_pair", world), embeddings, texts)

    def new_pairs(model):
        return [best[:2] if best.attr == "a0" else None for (best,) in model.with_bias(0).guesses(vectors, 1)]

    assert sum(map(bool, new_pairs(text))) > is_new.sum() / 2
    assert new_pairs(fused) == new_pairs(text)
    assert new_pairs(load_fitted(tmp_path / "fit")) == new_pairs(fused)
