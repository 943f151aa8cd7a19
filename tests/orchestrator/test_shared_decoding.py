"""Models with one preprocessing are loaded side by side, and each image is decoded once for all of them."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution import passes
from orchestrator.execution.networks import LoadedNetworks
from tasks.images import decoding
from tests.support.checkpoints import write_dual, write_meru
from tests.support.command import embedded_counts, metrics_of, record_of
from tests.support.synthetic import make_labels, write_images, write_sweep

pytestmark = pytest.mark.slow

PREPROCESS = {"resize": 36, "squash": True, "crop": 32, "mean": 0.4, "std": 0.25}


@pytest.fixture
def count(tmp_path):
    return len(write_images(tmp_path, make_labels(attrs=3, objs=3)))


@pytest.fixture
def five(tmp_path, tiny_clip, tiny_dinov2, tiny_meru):
    models = {
        "clip": {"encoder": "open_clip", "name": str(tiny_clip)},
        "dino": {"encoder": "transformers", "name": str(tiny_dinov2), "layers": [1]},
        "meru": tiny_meru,
        "baseline": {"encoder": "meru", "checkpoint": str(write_meru(tmp_path / "clip.pth", hyperbolic=False, seed=1))},
        "siglip": {"encoder": "transformers", "name": str(write_dual(tmp_path / "siglip", "siglip"))},
    }
    return {name: keys | {"preprocess": PREPROCESS} for name, keys in models.items()}


@pytest.fixture
def decodings(monkeypatch):
    """A list that grows by one for each file that is decoded in this process."""
    files, decode = [], decoding.decode
    monkeypatch.setattr("orchestrator.commands.sweep.save_pictures", lambda *_: None)
    monkeypatch.setattr(decoding, "decode", lambda file, rendering: files.append(file) or decode(file, rendering))
    return files


def assert_as_if_alone(orch, tmp_path, monkeypatch, models):
    orch("embed", "sweep.yaml", "--output", "together").succeeded()
    monkeypatch.setattr(passes, "MOST_WEIGHTS_TOGETHER", 0)
    assert orch("embed", "sweep.yaml", "--output", "alone", "--cache", "other").succeeded().out.count("Loading") > 1
    for model in models:
        with (
            np.load(tmp_path / f"together/toy/{model}.npz") as found,
            np.load(tmp_path / f"alone/toy/{model}.npz") as own,
        ):
            np.testing.assert_equal(dict(found), dict(own))


def test_five_models_and_a_twin_decode_each_image_once(orch, tmp_path, monkeypatch, count, five, decodings):
    models = five | {"mean": five["dino"] | {"pooling": "patch_mean"}}
    out = orch("sweep", write_sweep(tmp_path, models=models)).succeeded().out
    assert len(decodings) == count and out.count("Loading") == 1
    assert embedded_counts(tmp_path) == [count] * 6
    assert embedded_counts(tmp_path, "images_read") == [count, 0, 0, 0, 0, 0]
    assert_as_if_alone(orch, tmp_path, monkeypatch, models)


def test_a_model_whose_inputs_differ_gets_its_own(orch, tmp_path, monkeypatch, count, five, decodings):
    """These two libraries round an odd offset of the crop differently."""
    models = {name: five[name] | {"preprocess": PREPROCESS | {"resize": 35}} for name in ("clip", "dino")}
    orch("sweep", write_sweep(tmp_path, models=models)).succeeded()
    assert len(decodings) == 2 * count
    assert_as_if_alone(orch, tmp_path, monkeypatch, models)


def test_each_model_of_a_pass_embeds_only_what_its_cells_read(orch, tmp_path, count, five, decodings):
    experiments = {"texts": {"models": "clip", "methods": "zs_prim"}, "all": {"models": "meru", "methods": "int_prim"}}
    orch("sweep", write_sweep(tmp_path, models=five, experiments=experiments)).succeeded()
    first, second = embedded_counts(tmp_path)
    assert len(decodings) == second == count and 0 < first < count


def test_no_more_is_loaded_at_once_than_there_is_room_for(orch, tmp_path, monkeypatch, count, five, decodings):
    write_meru(tmp_path / "third.pth", seed=2)
    models = {name: five[name] for name in ("meru", "baseline")}
    models["third"] = five["meru"] | {"checkpoint": "third.pth"}
    monkeypatch.setattr(passes, "MOST_WEIGHTS_TOGETHER", 2.5 * (tmp_path / "third.pth").stat().st_size)
    out = orch("sweep", write_sweep(tmp_path, models=models)).succeeded().out
    assert "Loading meru, baseline to" in out and "Loading third to" in out and len(decodings) == 2 * count


def test_a_model_that_cannot_be_loaded_fails_alone(orch, tmp_path, count, five):
    (tmp_path / "siglip/model.safetensors").write_bytes(b"cut off")
    done = orch("sweep", write_sweep(tmp_path, models={name: five[name] for name in ("clip", "siglip", "meru")}))
    assert done.status == 1 and "one by one" in done.out and "model 'siglip'" in done.err
    statuses = {(cell["model"], cell["status"]) for cell in record_of(tmp_path)["cells"]}
    assert statuses == {("clip", "computed"), ("siglip", "failed"), ("meru", "computed")}


def test_an_error_in_mid_pass_loses_no_vector_and_runs_no_cell_twice(orch, tmp_path, monkeypatch, count, five):
    def images(loaded, network, places, *others, embed=LoadedNetworks.embed_images):
        if len(loaded._embedders) > 1 and stored:
            raise MemoryError
        return embed(loaded, network, places, *others)

    def add(store, keys, vectors, add=EmbeddingStore.add):
        stored.extend(keys if store._folder.name != "texts" else ())
        add(store, keys, vectors)

    sweep, stored = write_sweep(tmp_path, models={name: five[name] for name in ("clip", "meru")}), []
    monkeypatch.setattr("orchestrator.execution.local.usable_cores", lambda: 1)
    orch("sweep", sweep, "--cache", "other").succeeded()
    expected = metrics_of(tmp_path)
    monkeypatch.setattr(LoadedNetworks, "embed_images", images)
    monkeypatch.setattr(EmbeddingStore, "add", add)
    assert "one by one: MemoryError" in (out := orch("sweep", sweep).succeeded().out) and "4 computed" in out
    assert len(stored) == 2 * count
    assert_frame_equal(metrics_of(tmp_path), expected)


def test_patches_are_pooled_without_loading_their_model_again(orch, tmp_path, count, five, tiny_talk2dino):
    sweep = write_sweep(tmp_path, models={"clip": five["clip"], "talk": tiny_talk2dino | {"preprocess": PREPROCESS}})
    out = orch("sweep", sweep).succeeded().out
    assert out.count("Loading") == 1 and "4 computed" in out
    assert sum(embedded_counts(tmp_path, "images_read")) == count


@pytest.mark.usefixtures("shared_ray")
def test_an_actor_holds_several_models(orch, tmp_path, count, five):
    sweep = write_sweep(tmp_path, models={name: five[name] for name in ("meru", "baseline")})
    assert "one by one" not in orch("sweep", sweep).succeeded().out
    assert embedded_counts(tmp_path, "images_read") == [count, 0]
    geometries = {
        weights["model"]: (weights["geometry"], bool(weights["curvature"]))
        for weights in record_of(tmp_path)["weights"]
    }
    assert geometries == {"meru": ("hyperbolic", True), "baseline": ("spherical", False)}
