"""Images of more than 8 bits go through one scale, which a fitted file keeps."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from PIL import Image
from polars.testing import assert_frame_equal

from orchestrator.cache.keys import digest_of
from orchestrator.sources.encoded import image_key
from tasks.images.decoding import PixelRange, Quirk, Rendering
from tests.support.command import embedded_counts, metrics_of, record_of
from tests.support.study import write_study
from tests.support.synthetic import make_image, write_sweep

ONE_FIT = {"main": {"methods": ["int_prim"]}}


def draw(deep=1.0, splits=("train", "val", "test")):
    """Write grey images whose attribute is their brightness: as 8 bits, or as so many times their 12-bit values."""
    for number, (name, attr, _, split) in enumerate(pl.read_csv("labels.csv").rows()):
        levels = np.asarray(make_image(number).convert("L")) // 8 + 50 * int(attr[1])
        if split in splits:
            Image.fromarray((levels * (4095 / 255 * deep)).round().astype(np.uint16) if deep else levels).save(name)


def scale_of(folder):
    return [entry.get("pixel_range") for entry in record_of(folder)["weights"]]


def test_only_deep_images_have_the_scale_in_their_keys():
    scaled = Rendering(pixel_range=PixelRange(0.0, 4095.0))
    assert image_key("hash", Quirk.NONE, scaled) == "hash"
    assert image_key("hash", Quirk.TURNED | Quirk.TRANSPARENT, scaled) == digest_of(["hash", [3, 1.0, 1.0, 1.0]])
    assert image_key("hash", Quirk.DEEP, scaled) == digest_of(["hash", [8, 0.0, 4095.0]])


@pytest.mark.slow
def test_deep_images_give_the_numbers_of_their_8_bit_versions(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    draw(deep=0)
    orch("sweep", "sweep.yaml").succeeded()
    expected = metrics_of(tmp_path)
    assert scale_of(tmp_path) == [None]

    draw()
    assert not orch("sweep", "sweep.yaml").succeeded().err
    assert_frame_equal(metrics_of(tmp_path), expected)
    assert scale_of(tmp_path) == [[0, 4095]]

    as_stored = ["--set", "models.m0.preprocess.as_stored=true", "--set", "datasets.toy.accept_leaks=true"]
    assert "nearly black" in orch("sweep", "sweep.yaml", *as_stored).succeeded().err  # so some cannot be told apart

    # A brighter test image does not move the scale.
    tested = pl.read_csv("labels.csv").filter(split="test")["image"][0]
    Image.fromarray(np.arange(1600, dtype=np.uint16).reshape(40, 40) * 4).save(tested)
    orch("sweep", "sweep.yaml").succeeded()
    assert embedded_counts(tmp_path) == [1] and scale_of(tmp_path) == [[0, 4095]]

    draw(deep=3)
    orch("sweep", "sweep.yaml", "--set", "models.m0.preprocess.pixel_range=[0, 12285]").succeeded()
    assert_frame_equal(metrics_of(tmp_path), expected)


@pytest.mark.slow
def test_each_dataset_of_a_model_has_its_scale_and_train_from_borrows_it(orch, tmp_path):
    write_study(tmp_path)
    draw(deep=4)
    Path("bright").mkdir()
    Path("images").rename("bright/images")
    Path("images").mkdir()
    draw()
    table = {"format": "table", "path": "labels.csv"}
    datasets = {"dim": table, "bright": table | {"images": "bright"}, "both": table | {"train_from": "bright"}}
    models = yaml.safe_load(Path("sweep.yaml").read_text())["models"]
    orch("sweep", write_sweep(tmp_path, models=models, datasets=datasets, experiments=ONE_FIT)).succeeded()
    assert scale_of(tmp_path) == [[0, 4095], [0, 16383], [0, 16383]]
    dim, bright, both = (metrics_of(tmp_path).filter(dataset=name)["value"].to_list() for name in datasets)
    assert dim == bright != both


def test_test_images_in_other_units_are_refused(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    draw()
    draw(deep=16, splits=["test"])
    assert "pixel_range: [0, 65535]" in " ".join(orch("sweep", "sweep.yaml").refused().err.split())
    assert "mostly cut off" in " ".join(orch("data", "check", "sweep.yaml").refused().out.split())
    orch("data", "check", "sweep.yaml", "--set", "models.m0.preprocess.pixel_range=[0, 65535]").succeeded()


@pytest.mark.slow
def test_a_fitted_file_scales_new_images_as_its_training_images(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    dimmest = pl.read_csv("labels.csv").filter(attr="a0")["image"][0]

    def predict(model, *options):
        return orch("predict", model, dimmest, "--format", "csv", "--cache", f"cache of {model}", *options)

    draw(deep=0)
    orch("fit", "sweep.yaml", "--output", "plain.safetensors").succeeded()
    expected = predict("plain.safetensors").succeeded().out
    draw()
    orch("fit", "sweep.yaml", "--output", "deep.safetensors").succeeded()
    assert predict("deep.safetensors").succeeded().out == expected

    assert (done := predict("plain.safetensors")).status == 1 and "has no scale" in " ".join(done.err.split())
    assert predict("plain.safetensors", "--set", "preprocess.pixel_range=[0, 4095]").succeeded().out == expected
    Image.fromarray(np.arange(1600, dtype=np.uint16).reshape(40, 40) * 40).save(dimmest)
    assert (done := predict("deep.safetensors")).status == 1 and "[0, 4095], would lose" in " ".join(done.err.split())
