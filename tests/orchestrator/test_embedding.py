"""Sweeps of image files through encoder actors, and the embedding cache."""

import shutil

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from orchestrator.cache.files import FileIndex, HashedFile
from tests.support.command import embedded_counts, heavy_imports, metrics_of, record_of, statuses
from tests.support.study import write_study
from tests.support.synthetic import file_of, make_image, make_labels, write_image, write_images, write_sweep

# A whole JPEG with a sound header, and a Huffman table that is not.
BROKEN_INSIDE = file_of(make_image(0), "JPEG").replace(b"\xff\xc4", b"\xff\xc4\x00\x04\xff\xff\xff\xc4", 1)


@pytest.fixture
def names(tmp_path):
    return write_images(tmp_path, make_labels(attrs=3, objs=3))


@pytest.fixture
def dino(tiny_dinov2):
    return {"encoder": "transformers", "name": str(tiny_dinov2)}


@pytest.mark.slow
def test_each_image_is_embedded_once(orch, tmp_path, names, dino):
    sweep = write_sweep(tmp_path, models={"dino": dino})
    assert orch("sweep", sweep).status == 0
    assert embedded_counts(tmp_path) == [len(names)]
    first = metrics_of(tmp_path)

    (tmp_path / names[0]).touch()
    assert heavy_imports("sweep", sweep, cwd=tmp_path) == []
    assert_frame_equal(metrics_of(tmp_path), first)

    sweep = write_sweep(tmp_path, models={"dino": dino}, experiments={"main": {"weighting": ["uniform", "sample"]}})
    assert "Loading" not in orch("sweep", sweep).succeeded().out
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["cached", "computed"], [])

    write_image(tmp_path / names[1], seed=1000)
    shutil.copy(tmp_path / names[2], tmp_path / names[3])
    done = orch("sweep", sweep).succeeded()
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["computed", "computed"], [1])
    assert "1 image with the same content as another" in done.err


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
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
    assert embedded_counts(tmp_path, "images_read") == [len(names), 0]
    assert "model 'absent'" in done.err and "model 'cut'" in done.err and "save_pretrained" in done.err


@pytest.mark.slow
def test_one_pass_serves_two_poolings_with_the_vectors_of_their_own_passes(orch, tmp_path, names, dino):
    models = {"cls": dino | {"layers": [1]}, "mean": dino | {"pooling": "patch_mean", "layers": [1, 2]}, "same": dino}
    sweep = write_sweep(tmp_path, models=models)
    assert orch("embed", sweep, "--output", "together").succeeded().out.count("Loading") == 1
    for model in ("cls", "mean"):
        orch("embed", sweep, "--output", "alone", "--cache", "other", "--only", f"model={model}").succeeded()
        with (
            np.load(tmp_path / f"together/toy/{model}.npz") as found,
            np.load(tmp_path / f"alone/toy/{model}.npz") as expected,
        ):
            np.testing.assert_equal(dict(found), dict(expected))


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["none", "altered"])
@pytest.mark.usefixtures("shared_ray")
def test_the_driver_sends_images_only_to_a_node_that_lacks_what_was_hashed(orch, tmp_path, monkeypatch, harm):
    write_study(tmp_path, experiments={"main": {}})
    orch("sweep", "sweep.yaml", "--cache", "clean").succeeded()
    clean, locate = metrics_of(tmp_path), FileIndex.locate
    files = sorted(shutil.copytree(tmp_path / "images", tmp_path / "on-worker/images").rglob("*.*"))
    size, content = sum(file.stat().st_size for file in files), files[0].read_bytes()
    if harm == "altered":
        files[0].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    def locate_on_worker(index, name):
        return locate(index, name)._replace(path=str(tmp_path / "on-worker" / name))

    def read_on_driver(file, read=HashedFile.read):
        return read(file._replace(path=file.path.replace("/on-worker", "")))

    monkeypatch.setattr(FileIndex, "locate", locate_on_worker)
    monkeypatch.setattr(HashedFile, "read", read_on_driver)
    done = orch("sweep", "sweep.yaml").succeeded()
    (sent,) = embedded_counts(tmp_path, "image_bytes_sent")
    assert sent == 0 if harm == "none" else len(content) <= sent <= size
    assert done.out.count("Sending the images of toy") == (harm != "none")
    assert_frame_equal(metrics_of(tmp_path), clean, check_exact=True)


@pytest.mark.slow
def test_bad_images_are_listed_together_and_skipped_only_on_request(orch, tmp_path, names, dino):
    (tmp_path / names[0]).unlink()
    (tmp_path / names[1]).write_text("<html>")
    (tmp_path / names[2]).write_bytes(BROKEN_INSIDE)
    done = orch("sweep", write_sweep(tmp_path, models={"dino": dino}))
    flaws = [f"{names[0]} is missing", f"{names[1]} is not an image", f"{names[2]} is unreadable"]
    assert done.status == 2 and all(flaw in done.err for flaw in [*flaws, "skip_bad_images"])

    assert orch("sweep", sweep := write_sweep(tmp_path, models={"dino": dino}, skip_bad_images=True)).status == 0
    assert list(record_of(tmp_path)["skipped"][0]["images"]) == names[:3]
    report, skipping = orch("report").succeeded().out, metrics_of(tmp_path)
    assert all(flaw in report for flaw in [*flaws, "3 images skipped"])
    assert orch("embed", sweep, "--output", "out").status == 0
    exported = {"dino": {"encoder": "precomputed", "path": "out/{dataset}/dino.npz"}}
    assert orch("sweep", write_sweep(tmp_path, models=exported, skip_bad_images=True)).status == 0
    assert_frame_equal(metrics_of(tmp_path), skipping)

    lines = (tmp_path / "labels.csv").read_text().splitlines()
    (tmp_path / "labels.csv").write_text("\n".join(lines[:1] + lines[4:]))
    orch("sweep", write_sweep(tmp_path, models={"dino": dino})).succeeded()
    assert_frame_equal(metrics_of(tmp_path), skipping)


@pytest.mark.slow
def test_damage_that_shows_late_loses_no_embedding(orch, tmp_path, names, dino):
    (tmp_path / names[0]).write_bytes(BROKEN_INSIDE)
    done = orch("sweep", write_sweep(tmp_path, models={"dino": dino}))
    assert done.status == 1 and f"{names[0]} is unreadable" in done.err and "skip_bad_images" in done.err
    write_image(tmp_path / names[0], seed=0)
    assert orch("sweep", "sweep.yaml").status == 0 and embedded_counts(tmp_path) == [1]
