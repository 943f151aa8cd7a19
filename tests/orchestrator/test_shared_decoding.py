"""Models with one preprocessing are loaded side by side, and each image is decoded once for all of them."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from orchestrator.execution import embedding, workplace
from tasks.encoders.running import pixels
from tests.support.checkpoints import write_dual, write_meru
from tests.support.command import embedded_counts, metrics_of, record_of
from tests.support.synthetic import make_labels, write_images, write_sweep

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.slow]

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
    files, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda file, rendering: files.append(file) or decode(file, rendering))
    return files


def assert_as_if_alone(orch, tmp_path, monkeypatch, models):
    orch("embed", "sweep.yaml", "--output", "together").succeeded()
    monkeypatch.setattr(workplace, "MOST_WEIGHTS_TOGETHER", 0)
    assert "read once" not in orch("embed", "sweep.yaml", "--output", "alone", "--cache", "other").succeeded().out
    for model in models:
        with (
            np.load(tmp_path / f"together/toy/{model}.npz") as found,
            np.load(tmp_path / f"alone/toy/{model}.npz") as own,
        ):
            np.testing.assert_equal(dict(found), dict(own))


def test_five_models_and_a_twin_decode_each_image_once(orch, tmp_path, monkeypatch, count, five, decodings):
    models = five | {"mean": five["dino"] | {"pooling": "patch_mean"}}
    out = orch("sweep", write_sweep(tmp_path, models=models)).succeeded().out
    assert len(decodings) == count and out.count("Loading") == 1 and "by dino, meru, baseline, siglip too" in out
    assert embedded_counts(tmp_path) == [count] * 5
    assert embedded_counts(tmp_path, "images_read") == [count, 0, 0, 0, 0]
    assert_as_if_alone(orch, tmp_path, monkeypatch, models)


def test_a_model_whose_inputs_differ_gets_its_own(orch, tmp_path, monkeypatch, count, five, decodings):
    """These two libraries round an odd offset of the crop differently."""
    models = {name: five[name] | {"preprocess": PREPROCESS | {"resize": 35}} for name in ("clip", "dino")}
    orch("sweep", write_sweep(tmp_path, models=models)).succeeded()
    assert len(decodings) == 2 * count
    assert_as_if_alone(orch, tmp_path, monkeypatch, models)


def test_a_companion_embeds_what_the_first_model_did_not_need(orch, tmp_path, count, five, decodings):
    experiments = {"texts": {"models": "clip", "methods": "zs_prim"}, "all": {"models": "meru", "methods": "int_prim"}}
    orch("sweep", write_sweep(tmp_path, models=five, experiments=experiments)).succeeded()
    first, second = embedded_counts(tmp_path, "images_read")
    assert len(decodings) == first + second == count and min(first, second) > 0


def test_no_more_is_loaded_at_once_than_there_is_room_for(orch, tmp_path, monkeypatch, count, five, decodings):
    write_meru(tmp_path / "third.pth", seed=2)
    models = {name: five[name] for name in ("meru", "baseline")}
    models["third"] = five["meru"] | {"checkpoint": "third.pth"}
    monkeypatch.setattr(workplace, "MOST_WEIGHTS_TOGETHER", 2.5 * (tmp_path / "third.pth").stat().st_size)
    out = orch("sweep", write_sweep(tmp_path, models=models)).succeeded().out
    assert "Loading meru, baseline\n" in out and "Loading third\n" in out and len(decodings) == 2 * count


def test_a_model_that_cannot_be_loaded_fails_alone(orch, tmp_path, count, five):
    (tmp_path / "siglip/model.safetensors").write_bytes(b"cut off")
    done = orch("sweep", write_sweep(tmp_path, models={name: five[name] for name in ("clip", "siglip", "meru")}))
    assert done.status == 1 and "one by one" in done.out and "model 'siglip'" in done.err
    statuses = {(cell["model"], cell["status"]) for cell in record_of(tmp_path)["cells"]}
    assert statuses == {("clip", "computed"), ("siglip", "failed"), ("meru", "computed")}


def test_an_error_in_mid_pass_loses_no_vector_and_runs_no_cell_twice(orch, tmp_path, monkeypatch, count, five):
    from orchestrator.execution.in_process import LocalEncoder
    from orchestrator.execution.loaded_model import LoadedModel

    def images(model, files, mode, images_left, rendering, companions, embed=LoadedModel.images):
        if companions and images_left <= len(files):
            raise MemoryError
        embedded.extend(files * (1 + len(companions)))
        return embed(model, files, mode, images_left, rendering, companions)

    sweep, embedded = write_sweep(tmp_path, models={name: five[name] for name in ("clip", "meru")}), []
    monkeypatch.setattr(LocalEncoder, "_cpu_request", 2)
    orch("sweep", sweep, "--cache", "other").succeeded()
    expected = metrics_of(tmp_path)
    monkeypatch.setattr(LoadedModel, "images", images)
    choices, choose = [], embedding.best_mode
    monkeypatch.setattr(embedding, "best_mode", lambda *given: choices.append(given[-1]) or choose(*given))
    assert "one by one: MemoryError" in (out := orch("sweep", sweep).succeeded().out) and "4 computed" in out
    assert len(embedded) == 2 * count and choices == ["clip/toy", "meru/toy"]
    assert_frame_equal(metrics_of(tmp_path), expected)


def test_patches_are_pooled_once_their_model_is_alone(orch, tmp_path, count, five, tiny_talk2dino):
    sweep = write_sweep(tmp_path, models={"clip": five["clip"], "talk": tiny_talk2dino | {"preprocess": PREPROCESS}})
    out = orch("sweep", sweep).succeeded().out
    assert out.index("Loading clip, talk\n") < out.index("Loading talk\n") and "4 computed" in out
    assert sum(embedded_counts(tmp_path, "images_read")) == count


@pytest.mark.on_ray
def test_an_actor_holds_several_models(orch, tmp_path, count, five):
    sweep = write_sweep(tmp_path, models={name: five[name] for name in ("meru", "baseline")})
    assert "one by one" not in orch("sweep", sweep).succeeded().out
    assert embedded_counts(tmp_path, "images_read") == [count, 0]
    geometries = {
        weights["model"]: (weights["geometry"], bool(weights["curvature"]))
        for weights in record_of(tmp_path)["weights"]
    }
    assert geometries == {"meru": ("hyperbolic", True), "baseline": ("spherical", False)}
