"""Sweeps of image files through encoder actors, and the embedding cache."""

import shutil

import pytest
from polars.testing import assert_frame_equal

from tests.support.command import embedded_counts, heavy_imports, metrics_of, statuses
from tests.support.synthetic import make_labels, write_image, write_images, write_sweep

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.fixture
def names(tmp_path):
    return write_images(tmp_path, make_labels(attrs=3, objs=3))


@pytest.fixture
def dino(tiny_dinov2):
    return {"encoder": "transformers", "name": str(tiny_dinov2)}


def test_each_image_is_embedded_once(orch, tmp_path, names, dino):
    sweep = write_sweep(tmp_path, models={"dino": dino})
    assert orch("sweep", sweep).status == 0
    assert embedded_counts(tmp_path) == [len(names)]
    first = metrics_of(tmp_path)

    (tmp_path / names[0]).touch()
    assert heavy_imports("sweep", sweep, cwd=tmp_path) == []
    assert_frame_equal(metrics_of(tmp_path), first)

    sweep = write_sweep(tmp_path, models={"dino": dino}, experiments={"main": {"weighting": ["uniform", "sample"]}})
    assert "Loading" not in orch("sweep", sweep).out
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["cached", "computed"], [])

    write_image(tmp_path / names[1], seed=1000)
    shutil.copy(tmp_path / names[2], tmp_path / names[3])
    done = orch("sweep", sweep)
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["computed", "computed"], [1])
    assert "1 image with the same content as another" in done.err


def test_models_take_turns_and_one_without_weights_fails_alone(orch, tmp_path, names, dino):
    shutil.copytree(dino["name"], tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"cut off")
    models = {
        "absent": dino | {"name": "./nowhere"},
        "cut": dino | {"name": "./cut"},
        "cls": dino,
        "mean": dino | {"pooling": "patch_mean"},
    }
    done = orch("sweep", write_sweep(tmp_path, models=models))
    assert done.status == 1
    assert statuses(tmp_path) == ["failed", "failed", "computed", "computed"]
    assert embedded_counts(tmp_path) == [len(names)] * 2
    assert "model 'absent'" in done.err and "model 'cut'" in done.err and "save_pretrained" in done.err
