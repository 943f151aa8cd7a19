"""Input that would give a wrong or a misleading number gives the right one, or a warning."""

import shutil

import polars as pl
import pytest
from PIL import Image
from polars.testing import assert_frame_equal

from orchestrator.planning.planner import make_plan
from orchestrator.sweepfile.load import load_sweep
from tasks.encoders.base import Traits
from tests.support.command import embedded_counts, metrics_of, record_of
from tests.support.study import write_study
from tests.support.synthetic import make_image, write_sweep

ONE_FIT = {"main": {"methods": ["int_prim"]}}
AS_STORED = ("--set", "models.m0.preprocess.as_stored=true")


@pytest.mark.slow
def test_turned_and_transparent_files_give_the_numbers_of_their_pictures(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    orch("sweep", "sweep.yaml").succeeded()
    upright = metrics_of(tmp_path)
    (exif := Image.Exif())[0x0112] = 6
    for number in range(10):
        make_image(number).transpose(Image.Transpose.ROTATE_90).save(f"images/{number}.png", exif=exif)
    orch("sweep", "sweep.yaml").succeeded()
    assert_frame_equal(metrics_of(tmp_path), upright)

    orch("sweep", "sweep.yaml", *AS_STORED).succeeded()
    assert embedded_counts(tmp_path) == [10] and not metrics_of(tmp_path).equals(upright)


@pytest.mark.slow
def test_drawings_that_are_taken_as_stored_are_warned_of_on_every_run(orch, tmp_path):
    count = write_study(tmp_path, experiments=ONE_FIT)
    for number in range(count):
        (drawing := Image.new("RGBA", (40, 48))).putalpha(make_image(number).convert("L"))
        drawing.save(f"images/{number}.png")
    assert "same embedding" not in orch("sweep", "sweep.yaml").succeeded().err
    for _ in range(2):
        assert "m0/toy: all images have nearly the same" in orch("sweep", "sweep.yaml", *AS_STORED).succeeded().err
        assert any("nearly the same" in warning for warning in record_of(tmp_path)["warnings"])
    assert (
        "nearly the same" in orch("sweep", "sweep.yaml", "--set", "models.m0.preprocess.background=0").succeeded().err
    )


@pytest.mark.slow
def test_different_files_with_one_embedding_are_named(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    make_image(1).save("images/2.png", compress_level=0)
    for command in (["sweep"], ["embed", "--output", "out"]):
        said = orch(*command, "sweep.yaml").succeeded().err
        assert "1 image with the same embedding" in said and "images/1.png" in said and "images/2.png" in said


def test_predict_labels_an_image_without_a_suffix_and_names_the_rest(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    orch("fit", "sweep.yaml", "--output", "fit.safetensors").succeeded()
    (new := tmp_path / "new").mkdir()
    shutil.copy("images/0.png", new / "IMG_1")
    (new / "notes.txt").write_text("Python notes")
    done = orch("predict", "fit.safetensors", "new").succeeded()
    assert "new/IMG_1" in done.out and "passed over 1 file" in done.err and "notes.txt" in done.err
    (new / "IMG_2.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    done = orch("predict", "fit.safetensors", "new")
    assert done.status == 1 and "new/IMG_1" in done.out and "IMG_2.HEIC is a HEIC image" in done.err


@pytest.mark.slow
def test_skipped_images_count_as_if_they_had_never_been_listed(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT, skip_bad_images=True)
    (table := pl.read_csv("labels.csv").drop("split")).write_csv("labels.csv")
    for name in table.filter(attr="a0")["image"]:
        (tmp_path / name).write_bytes(b"broken")

    def outcome():
        orch("sweep", "sweep.yaml").succeeded()
        counts = orch("data", "check", "sweep.yaml").succeeded().out.partition("Every attribute")[0]
        return counts, metrics_of(tmp_path).rows(), pl.read_parquet("results/test/splits/toy.parquet").rows()

    skipped = outcome()
    table.filter(pl.col("attr") != "a0").write_csv("labels.csv")
    assert skipped == outcome() and "4 attributes" in skipped[0]


def test_a_sweep_file_that_is_not_utf_8_is_warned_of_or_refused(orch, tmp_path, stored):
    text = write_sweep(tmp_path, experiments=ONE_FIT).read_text().replace("main", "r\xe9sum\xe9")
    (tmp_path / "sweep.yaml").write_bytes(text.encode("cp1252"))
    assert "sweep.yaml: not UTF-8" in orch("sweep", "sweep.yaml").succeeded().err
    assert set(metrics_of(tmp_path)["experiment"]) == {"r\xe9sum\xe9"}
    (tmp_path / "sweep.yaml").write_bytes(text.encode() + b"# it\x81s\n")
    assert f"line {text.count(chr(10)) + 1}: this is not UTF-8" in orch("sweep", "sweep.yaml").refused().err


def test_no_two_cells_or_trials_share_a_label(tmp_path):
    grid = {"weighting": "alignment", "temperature": [0.1, 0.2], "whitening": "paper", "methods": ["int_prim"]}
    others = {"words": {"prompts": {"pair": "{attr} {obj}"}}, "tuned": {"strength": {"tune": [0.5, 1]}}}
    experiments = {"main": grid} | {name: grid | more for name, more in others.items()}
    sweep = load_sweep(write_sweep(tmp_path, experiments=experiments))
    cells = [entry.cell for entry in make_plan(sweep, {("mine", "toy"): Traits("euclidean", True)}).entries]
    labels = [each.label for cell in cells for each in (cell, *cell.trials * bool(cell.tuned))]
    assert len(labels) == len(set(labels)) == 10 and "temperature=0.1" in labels[0]


def test_a_robustness_fit_is_scored_by_its_objects(orch, tmp_path, stored):
    from orchestrator import PrimitiveClassifier

    write_sweep(tmp_path, experiments={"main": {"task": "robustness", "methods": ["int_prim"]}})
    orch("fit", "sweep.yaml", "--output", "fit.safetensors").succeeded()
    table, fitted = pl.read_csv("labels.csv"), PrimitiveClassifier.load("fit.safetensors")
    X, objects = stored["image_embeddings"][::-1], table["obj"].to_numpy()
    share = (fitted.predict(X)[:, 1] == objects).mean()
    assert fitted.score(X, table.select("attr", "obj").rows()) == fitted.score(X, objects) == share > 0.3


def test_seeds_that_were_run_under_different_top_k_are_averaged_where_they_agree(orch, tmp_path, stored):
    write_sweep(tmp_path, experiments={"main": {"shots": 1, "seeds": 3, "methods": ["int_prim"]}})
    orch("sweep", "sweep.yaml").succeeded()
    before = orch("report", "--metric", "hm").succeeded().out
    orch("sweep", "sweep.yaml", "--set", "experiments.main.top_k=3", "--only", "seed=0").succeeded()
    assert orch("report", "--metric", "hm").succeeded().out == before
