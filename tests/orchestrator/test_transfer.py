"""`train_from`, and datasets that come as Parquet shards or from the Hub."""

import shutil

import numpy as np
import polars as pl
import pytest
import yaml

from tests.support.command import embedded_counts, metrics_of, record_of
from tests.support.hub import COMMIT
from tests.support.published import ROWS, write_shards
from tests.support.study import write_study
from tests.support.synthetic import write_sweep

MAIN = {"main": {"methods": "gde_prim", "datasets": ["street"]}}
TABLE = {"format": "table", "path": "labels.csv"}


def numbers(folder):
    return dict(metrics_of(folder).select("metric", "value").rows())


def move_test_images(folder):
    """Copy the test images to a dataset of their own, which has other names for them and no split."""
    tested = pl.read_csv(folder / "labels.csv").filter(split="test")
    (folder / "street/images").mkdir(parents=True)
    names = [f"images/{row}.png" for row in range(len(tested))]
    for old, new in zip(tested["image"], names, strict=True):
        shutil.copy(folder / old, folder / "street" / new)
    tested.select(image=pl.Series(names), attr=pl.col("attr").str.to_uppercase(), obj="obj").write_csv(
        folder / "street/labels.csv"
    )
    return {"studio": TABLE, "street": {"format": "table", "path": "street/labels.csv", "train_from": "studio"}}


@pytest.mark.slow
def test_fitting_on_one_dataset_and_testing_on_another(orch, tmp_path):
    write_study(tmp_path, datasets={"street": TABLE}, experiments=MAIN)
    orch("sweep", "sweep.yaml").succeeded()
    expected, datasets = numbers(tmp_path), move_test_images(tmp_path)
    models = yaml.safe_load((tmp_path / "sweep.yaml").read_text())["models"]
    orch("sweep", write_sweep(tmp_path, models=models, datasets=datasets, experiments=MAIN)).succeeded()
    assert numbers(tmp_path) == pytest.approx(expected) and not sum(embedded_counts(tmp_path))

    # The same from stored vectors: one file of both datasets, and a file for each.
    orch("embed", "sweep.yaml", "--output", "both").succeeded()
    alone = {"studio": TABLE, "street": {"format": "table", "path": "street/labels.csv"}}
    orch("embed", write_sweep(tmp_path, models=models, datasets=alone), "--output", "each").succeeded()
    for folder in ("both", "each"):
        stored = {"m0": {"encoder": "precomputed", "path": folder + "/{dataset}/m0.npz"}}
        orch("sweep", write_sweep(tmp_path, models=stored, datasets=datasets, experiments=MAIN)).succeeded()
        assert numbers(tmp_path) == pytest.approx(expected)
    refused = orch("sweep", "sweep.yaml", "--set", "models.m0.path=each/studio/m0.npz").refused()
    assert "cannot serve both" in refused.err


@pytest.mark.slow
def test_a_model_that_reads_no_image_gets_the_same_split_of_identical_files(orch, tmp_path):
    write_study(tmp_path, datasets={"toy": TABLE | {"resplit": True}})
    table = pl.read_csv("labels.csv")
    for names in table.group_by("attr", "obj").agg("image")["image"]:
        for name in names[2:]:
            shutil.copy(names[1], name)
    np.savez(
        "mine.npz",
        images=table["image"].to_list(),
        image_embeddings=np.random.default_rng(0).normal(size=(len(table), 4)),
    )
    sweep = yaml.safe_load((tmp_path / "sweep.yaml").read_text())
    sweep["models"]["stored"] = {"encoder": "precomputed", "path": "mine.npz"}
    orch("sweep", write_sweep(tmp_path, **sweep | {"experiments": {"main": {"methods": "int_prim"}}})).succeeded()
    record = record_of(tmp_path)
    assert len({entry["labels"] for entry in record["data"]}) == 1
    assert "each counts" in str(record["warnings"]) and "too good" not in str(record["warnings"])


@pytest.mark.slow
def test_a_dataset_from_the_hub_gives_the_numbers_of_its_files(orch, tmp_path, hub_server):
    images = write_shards(tmp_path / "set")
    write_study(tmp_path, datasets={"street": TABLE}, experiments=MAIN)
    pl.DataFrame(ROWS, ["image", "attr", "obj", "split"], orient="row").write_csv("labels.csv")
    for name, content in images.items():
        (tmp_path / name).write_bytes(content)
    orch("sweep", "sweep.yaml").succeeded()
    expected = numbers(tmp_path)

    files = (path for path in (tmp_path / "set").rglob("*") if path.is_file())
    hub_server.files = {path.relative_to(tmp_path / "set").as_posix(): path.read_bytes() for path in files}
    hub_server.files["loader.py"] = b"raise SystemExit"
    change = ["--set", "datasets.street={format: huggingface, name: lab/open}"]
    assert "a dry run does not open it" in orch("sweep", "sweep.yaml", *change, "--dry-run").succeeded().out
    assert not hub_server.downloads
    assert "Unpacking" in orch("sweep", "sweep.yaml", *change).succeeded().out
    assert numbers(tmp_path) == pytest.approx(expected)
    assert not any("loader" in path for path in hub_server.downloads)
    assert {"kind": "commit", "name": COMMIT, "use": "used", "detail": "lab/open"} in record_of(tmp_path)["inputs"][0][
        "items"
    ]
    assert "1 cached" in orch("sweep", "sweep.yaml", *change).succeeded().out
    assert "gated" in orch("sweep", "sweep.yaml", *change, "--set", "datasets.street.name=lab/gated").refused().err


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("hf-parquet", ["--set", "datasets.shard={format: huggingface, path: data}"]),
        ("hf-imagefolder", ["--set", "datasets.train-csv.resplit=true"]),
        ("kaggle-styles", ["--only", "dataset=no-commas"]),
        ("features-t7", []),
    ],
)
@pytest.mark.slow
def test_data_as_others_have_published_it(orch, tmp_path, reference, case, options):
    orch("sweep", reference / "cases" / case / "sweep.yaml", *options).succeeded()
    for entry in record_of(tmp_path, "sweep")["data"]:
        assert sum(entry["images"].values()) == (12 if entry["dataset"] == "train-csv" else 28)
