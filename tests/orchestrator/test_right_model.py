"""Vectors belong to one model, prompts to real labels, and a run keeps the account of its inputs."""

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from polars.testing import assert_frame_equal
from safetensors.torch import save_file

from tasks.errors import WeightsError
from tests.support.checkpoints import embedder_of, shaken
from tests.support.command import embedded_counts, metrics_of, record_of, statuses
from tests.support.synthetic import file_of, make_image, make_labels, write_image, write_images, write_sweep

ONE_FIT = {"main": {"methods": ["gls_pair"]}}
PLUGINS = """
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

class Forgetful:
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device):
        torch.manual_seed(0)
        self.parts = {"tower": nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.BatchNorm1d(8), nn.Dropout())}

    def encode_images(self, pixels):
        return self.parts["tower"](pixels)

class Random(Forgetful):
    def encode_images(self, pixels):
        return nn.functional.dropout(pixels.flatten(1))

class Centring(Forgetful):
    def encode_images(self, pixels):
        return (1 + pixels - pixels.mean(dim=0)).flatten(1)

class Loading:
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device):
        self.layer = nn.Linear(48, 8, bias=False)
        self.layer.load_state_dict(load_file(Path(__file__).with_name("own.safetensors")))

    def encode_images(self, pixels):
        return self.layer(pixels.flatten(1))
"""


@pytest.mark.slow
def test_a_plug_ins_networks_run_in_evaluation_mode_and_changing_vectors_are_stopped(tmp_path):
    (tmp_path / "forgetful.py").write_text(PLUGINS)
    embedder, files = embedder_of(tmp_path, encoder="forgetful:Forgetful"), [file_of(make_image(n)) for n in range(3)]
    together, alone = (embedder.files(some).vectors[0] for some in (files, files[:1]))
    np.testing.assert_allclose(together, alone, atol=1e-5)
    for name, cause in (("Random", "from one pass to the next"), ("Centring", "other images of its batch")):
        with pytest.raises(WeightsError, match=rf"{cause}\. Call eval\(\)"):
            embedder_of(tmp_path, encoder=f"forgetful:{name}")


@pytest.mark.slow
def test_weights_that_a_plug_in_loads_by_itself_never_get_stale_vectors(orch, tmp_path):
    def train(seed):
        save_file({"weight": torch.randn(8, 48, generator=torch.Generator().manual_seed(seed))}, "own.safetensors")

    (tmp_path / "loading.py").write_text(PLUGINS)
    names = write_images(tmp_path, make_labels(attrs=3, objs=3))
    write_sweep(tmp_path, models={"m": {"encoder": "loading:Loading"}}, experiments=ONE_FIT)
    train(0)
    orch("sweep", "sweep.yaml").succeeded()
    orch("sweep", "sweep.yaml").succeeded()
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["cached"], [])
    orch("fit", "sweep.yaml", "--output", "fit").succeeded()
    before = metrics_of(tmp_path)
    train(1)
    assert "have changed since" in orch("predict", "fit", names[0]).refused().err
    assert "set aside" in orch("sweep", "sweep.yaml").succeeded().out and not metrics_of(tmp_path).equals(before)
    orch("sweep", "sweep.yaml", "--cache", "cold", "--results", "cold/results").succeeded()
    assert_frame_equal(metrics_of(tmp_path), metrics_of(tmp_path / "cold"))


@pytest.mark.slow
def test_a_fitted_file_keeps_its_backbones_pooling(orch, tmp_path):
    config = transformers.BeitConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    for part in (shaken(transformers.BeitModel(config)), transformers.ViTImageProcessor(size=32)):
        part.save_pretrained(tmp_path / "beit")
    names = write_images(tmp_path, make_labels(attrs=3, objs=3))
    write_sweep(tmp_path, models={"m": {"encoder": "transformers", "name": "beit"}}, experiments=ONE_FIT)
    orch("fit", "sweep.yaml", "--output", "fit").succeeded()
    orch("predict", "fit", names[0]).succeeded()
    assert "other weights" in orch("predict", "fit", names[0], "--set", "pooling=cls").refused().err


@pytest.mark.slow
def test_code_and_folders_that_are_not_hashed_put_a_plug_in_in_doubt(tmp_path):
    (tmp_path / "computed_part.py").write_text("")
    (tmp_path / "doubtful.py").write_text(
        "class Plain:\n"
        "    def __init__(self, device, module='', folder=''):\n"
        "        __import__('computed_' + module if module else 'sys')\n"
        "    def encode_images(self, pixels):\n"
        "        return pixels.flatten(1)\n"
    )
    (tmp_path / "many").mkdir()
    for number in range(1001):
        (tmp_path / "many" / str(number)).touch()
    for options in ({}, {"module": "part"}, {"folder": "./many"}):
        profile = embedder_of(tmp_path, encoder="doubtful:Plain", options=options).profile()
        assert profile.has_unhashed_weights == bool(options)


def upgrade_library(monkeypatch):
    """Make every model give other vectors, in a way that its cache key does not cover."""
    monkeypatch.setattr("tasks.encoders.models.base.Encoder.finish", lambda encoder, features: features.flip(1).float())


def test_forcing_a_dataset_with_nothing_cached_never_joins_old_vectors_to_new(orch, tmp_path, tiny_clip, monkeypatch):
    labels = make_labels(attrs=3, objs=3)
    write_images(tmp_path, labels)
    (street := tmp_path / "street").mkdir()
    for number, name in enumerate(write_images(street, labels)):
        write_image(street / name, 5000 + number)
    datasets = {"a": {"format": "table", "path": "labels.csv"}, "b": {"format": "table", "path": "street/labels.csv"}}
    datasets["b-from-a"] = datasets["b"] | {"train_from": "a"}
    models = {"m": {"encoder": "open_clip", "name": str(tiny_clip)}}
    write_sweep(tmp_path, models=models, datasets=datasets, experiments=ONE_FIT)
    orch("sweep", "sweep.yaml", "--only", "dataset=a").succeeded()
    upgrade_library(monkeypatch)
    assert "set aside" in orch("sweep", "sweep.yaml", "--force", "--only", "dataset=b").succeeded().out
    orch("sweep", "sweep.yaml").succeeded()
    orch("sweep", "sweep.yaml", "--cache", "cold", "--results", "cold/results").succeeded()
    assert_frame_equal(metrics_of(tmp_path), metrics_of(tmp_path / "cold"), abs_tol=1e-3)


@pytest.mark.slow
def test_forcing_one_dataset_outdates_the_changed_models_other_rows(orch, tmp_path, tiny_clip, monkeypatch):
    table = {"format": "table", "path": "labels.csv"}
    write_images(tmp_path, make_labels(attrs=3, objs=3))
    models, datasets = (
        {"m": {"encoder": "open_clip", "name": str(tiny_clip)}},
        {"a": table, "b": table | {"max_per_pair": 4}},
    )
    write_sweep(tmp_path, models=models, datasets=datasets, experiments=ONE_FIT)
    orch("sweep", "sweep.yaml").succeeded()
    upgrade_library(monkeypatch)
    assert "set aside" in orch("sweep", "sweep.yaml", "--force", "--only", "dataset=a").succeeded().out
    assert statuses(tmp_path) == ["computed", "pending"] and set(metrics_of(tmp_path)["dataset"]) == {"a"}


def turned(vectors):
    """The vectors as another model might give them: of the same lengths, but around another axis."""
    axis = vectors.mean(axis=0) / np.linalg.norm(vectors.mean(axis=0))
    return vectors - 2 * np.outer(vectors @ axis, axis)


@pytest.mark.parametrize(
    ("geometry", "change", "words"),
    [
        ("euclidean", lambda v: v * 10, "typical length"),
        ("spherical", lambda v: v * 10, None),
        ("spherical", turned, "cosine"),
    ],
)
def test_predict_refuses_vectors_that_are_unlike_the_training_ones(orch, tmp_path, stored, geometry, change, words):
    sweep = write_sweep(tmp_path, experiments={"main": {"methods": "gls_pair", "geometry": geometry}})
    orch("fit", sweep, "--output", "fit").succeeded()
    np.savez("new.npz", **stored | {"image_embeddings": change(stored["image_embeddings"])})
    if words:
        assert words in orch("predict", "fit", "new.npz").refused().err
        orch("predict", "fit", "new.npz", "--same-model").succeeded()
    else:
        assert orch("predict", "fit", "new.npz").succeeded().out == orch("predict", "fit", "mine.npz").succeeded().out


def test_a_recorded_model_decides_before_the_look_of_the_vectors(orch, tmp_path, stored):
    np.savez("mine.npz", **stored, model_key="first")
    orch("fit", write_sweep(tmp_path, experiments=ONE_FIT), "--output", "fit").succeeded()
    np.savez("far.npz", **stored | {"image_embeddings": stored["image_embeddings"] * 3}, model_key="first")
    np.savez("other.npz", **stored, model_key="second")
    orch("predict", "fit", "far.npz").succeeded()
    assert "other weights or preprocessing" in orch("predict", "fit", "other.npz").refused().err


def test_train_from_refuses_another_models_vectors(orch, tmp_path, stored):
    table = {"format": "table", "path": "labels.csv"}
    models = {"m": {"encoder": "precomputed", "path": "{dataset}.npz"}}
    datasets = {"mine": table, "street": table | {"train_from": "mine"}}
    write_sweep(
        tmp_path, models=models, datasets=datasets, experiments={"main": {"datasets": "street", "methods": "knn"}}
    )
    np.savez("street.npz", **stored | {"image_embeddings": turned(stored["image_embeddings"])})
    assert "seem to be of another model" in orch("sweep", "sweep.yaml").refused().err
    orch("sweep", "sweep.yaml", "--set", "models.m.same_model=true").succeeded()
    for name in ("mine", "street"):
        np.savez(f"{name}.npz", **stored, model_key=name)
    assert "other weights or preprocessing" in orch("sweep", "sweep.yaml").refused().err


def test_a_run_stores_the_account_and_names_what_is_left(orch, tmp_path, stored):
    write_sweep(tmp_path, experiments=ONE_FIT)
    assert (
        "Not used"
        not in orch("sweep", "sweep.yaml").succeeded().out + orch("data", "check", "sweep.yaml").succeeded().out
    )
    pl.read_csv("labels.csv").with_columns(site=1).write_csv("labels.csv")
    assert "Not used of dataset 'toy': the column 'site'" in orch("sweep", "sweep.yaml").succeeded().out
    assert "Not used:\n  the column 'site'" in orch("data", "check", "sweep.yaml").succeeded().out
    (inputs,) = record_of(tmp_path)["inputs"]
    assert [(item["name"], item["use"]) for item in inputs["items"]][-2:] == [("split", "used"), ("site", "unused")]


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ({"phrases": {"A0": "old"}}, "'A0' of `phrases` is no label. Did you mean 'a0'"),
        ({"in_pairs": {"phrases": {"a0": "old", "a1": "Old"}}}, "'a1' gets the same prompts as 'a0'"),
    ],
)
def test_phrases_that_name_nothing_or_merge_two_labels(orch, tmp_path, stored, prompts, words):
    assert words in orch("sweep", write_sweep(tmp_path, prompts=prompts)).refused().err


def test_bare_numbers_are_refused_only_where_prompts_are_read(orch, tmp_path, stored):
    pl.read_csv("labels.csv").with_columns(pl.col("attr").str.slice(1)).write_csv("labels.csv")
    write_sweep(tmp_path, experiments={"main": {"methods": ["zs_pair", "int_prim"]}})
    assert "is a bare number" in orch("sweep", "sweep.yaml").refused().err
    orch("sweep", "sweep.yaml", "--only", "method=int_prim").succeeded()
    phrases = ", ".join(f"{number}: a{number}" for number in range(5))
    orch("sweep", "sweep.yaml", "--set", f"prompts={{phrases: {{{phrases}}}}}").succeeded()
