"""Test images that are also trained or tuned on stop a run, and the advice that it gives works."""

import shutil

import numpy as np
import polars as pl
import pytest

from tasks.datasets.checks import find_overlap
from tasks.datasets.labels import Labels
from tasks.likeness import equal_vectors
from tests.support.command import metrics_of, record_of
from tests.support.layouts import write_waterbirds
from tests.support.study import write_study
from tests.support.synthetic import write_image, write_sweep

ONE_FIT = {"main": {"methods": ["int_prim"]}}
TABLE = {"format": "table", "path": "labels.csv"}
COMMANDS = (["sweep"], ["fit", "--output", "fit.safetensors"], ["data", "check"])


def first_of(split):
    return pl.read_csv("labels.csv").filter(split=split)["image"][0]


def sweep_of(folder, **keys):
    return write_sweep(folder, datasets={"toy": TABLE | keys}, experiments=ONE_FIT)


def copy_vector(stored, original, copy):
    names = stored["images"].tolist()
    stored["image_embeddings"][names.index(copy)] = stored["image_embeddings"][names.index(original)]
    np.savez("mine.npz", **stored)


def assert_stopped(orch, *words):
    for command in COMMANDS:
        done = orch(*command, "sweep.yaml").refused()
        said = " ".join((done.out + done.err).split())
        assert all(word in said for word in words), said


def test_every_repeated_split_is_searched():
    labels = Labels.from_names("aaaaa", "xxxxx", [None] * 5)
    repeats = {0: np.int8([0, 0, 2, 0, 2]), 1: np.int8([1, 2, 2, 0, 2])}
    labels = Labels(labels.attrs, labels.objs, labels.pairs, repeats[0], repeats)
    assert find_overlap(labels, np.array([0, 0, 2, 3, 4]), "test", ("train", "val")) == {1: 0}


def as_bfloat16(vectors):
    return ((vectors.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("width", [10, 32, 768])
@pytest.mark.parametrize("change", [np.copy, np.float16, as_bfloat16, lambda v: np.float16(v * 0.37)])
def test_vectors_are_equal_up_to_rounding_and_scale(width, change):
    vectors = (1 + np.random.default_rng(width).normal(size=(6000, width))).astype(np.float32)
    vectors[5000:] = np.tile(change(vectors[:500]), (2, 1))
    assert equal_vectors(vectors).tolist() == [*range(5000), *range(500), *range(500)]
    assert equal_vectors(vectors[:1]).tolist() == [0]


@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 10])
def test_narrow_vectors_are_not_equal_by_chance(width):
    vectors = np.random.default_rng(0).normal(size=(3000 if width > 1 else 30, width)).astype(np.float32)
    vectors[-1] = vectors[0]
    assert equal_vectors(vectors).tolist() == [*range(len(vectors) - 1), 0]


@pytest.mark.parametrize("side", ["train", "val"])
def test_an_identical_file_stops_a_model_that_reads_images(orch, tmp_path, side):
    write_study(tmp_path, experiments=ONE_FIT)
    shutil.copy(first_of(side), first_of("test"))
    assert_stopped(orch, "1 test image with the same content", f"{first_of('test')} (test) = {first_of(side)} ({side})")
    assert not (tmp_path / "results/test/run.json").exists()
    mended = orch("data", "check", "sweep.yaml", "--set", "datasets.toy.resplit=true").succeeded().out
    assert "too good" not in mended


def test_an_identical_file_stops_stored_vectors_even_if_their_results_are_cached(orch, tmp_path, stored):
    assert not orch("sweep", sweep_of(tmp_path)).succeeded().err
    for split in ("train", "test"):
        write_image(tmp_path / first_of(split), seed=0)
    assert_stopped(orch, "1 test image with the same content", "`resplit: true`", "`accept_leaks: true`")


def test_an_identical_stored_vector_stops_every_run_until_it_is_accepted(orch, tmp_path, stored):
    copy_vector(stored, first_of("train"), first_of("test"))
    for _ in range(2):
        orch("sweep", sweep_of(tmp_path, accept_leaks=True)).succeeded()
        assert sum("1 test image with the same embedding" in w for w in record_of(tmp_path)["warnings"]) == 1
        assert "dataset 'toy' has 1 test image" in orch("data", "check", "sweep.yaml").succeeded().out
        sweep_of(tmp_path)
        assert_stopped(orch, "1 test image with the same embedding", first_of("test"))


def test_a_copy_between_training_and_validation_is_only_warned_of(orch, tmp_path, stored):
    copy_vector(stored, first_of("train"), first_of("val"))
    assert "1 image with the same embedding" in orch("sweep", sweep_of(tmp_path)).succeeded().err


def test_the_advice_on_equal_vectors_in_a_made_split_works(orch, tmp_path, stored):
    table = pl.read_csv("labels.csv").drop("split").with_columns(like=pl.col("image").first().over("attr", "obj"))
    table = table.with_columns(like=pl.when(pl.int_range(pl.len()) % 3 == 0).then("like").otherwise("image"))
    for copy, original in table.select("image", "like").rows():
        copy_vector(stored, original, copy)
    table.write_csv("labels.csv")
    said = " ".join(orch("sweep", sweep_of(tmp_path, seed=[0, 1, 2])).refused().err.split())
    assert f"there are {len(table) - table['like'].n_unique()} copies" in said and "resplit" not in said
    orch("sweep", sweep_of(tmp_path, seed=[0, 1, 2], columns={"group": "like"})).succeeded()
    table.unique("like").write_csv("labels.csv")
    orch("sweep", sweep_of(tmp_path, seed=[0, 1, 2])).succeeded()


def test_a_group_on_both_sides_stops_the_run(orch, tmp_path, stored):
    def share_a_patient(*splits):
        patient = pl.when(pl.col("image").is_in(list(map(first_of, splits)))).then(pl.lit("p7")).otherwise("image")
        pl.read_csv("labels.csv").with_columns(patient=patient).write_csv("labels.csv")
        return sweep_of(tmp_path, columns={"group": "patient"})

    assert "1 validation image with the same group" in orch("sweep", share_a_patient("train", "val")).succeeded().err
    share_a_patient("train", "test")
    assert_stopped(orch, "1 test image with the same group", f"p7: {first_of('test')} (test)", "`resplit: true`")
    assert "same group" not in orch("sweep", "sweep.yaml", "--set", "datasets.toy.resplit=true").succeeded().err


@pytest.mark.parametrize("heading", ["group", "Groups", "GROUP_ID"])
def test_a_column_of_groups_that_is_not_used_is_asked_about(orch, tmp_path, stored, heading):
    table = pl.read_csv("labels.csv")
    table.with_columns(pl.col("image").alias(heading)).write_csv("labels.csv")
    said = " ".join(orch("sweep", sweep_of(tmp_path)).refused().err.split())
    assert f"`columns: {{group: {heading}}}`" in said and "`columns: {group: null}`" in said
    for answer in (heading, None):
        assert not orch("sweep", sweep_of(tmp_path, columns={"group": answer})).succeeded().err
    table.with_columns((pl.col("attr") + pl.col("obj")).alias(heading)).write_csv("labels.csv")
    assert not orch("sweep", sweep_of(tmp_path)).succeeded().err


def transfer(folder, path="mine.npz", studio=(), **street):
    datasets = {"studio": TABLE | dict(studio), "street": TABLE | {"train_from": "studio"} | street}
    models = {"mine": {"encoder": "precomputed", "path": path}}
    experiments = {"main": {"methods": ["int_prim"], "datasets": ["street"]}}
    return write_sweep(folder, models=models, datasets=datasets, experiments=experiments)


@pytest.mark.parametrize("path", ["mine.npz", "{dataset}.npz"])
def test_train_from_a_dataset_that_lists_the_same_images(orch, tmp_path, stored, path):
    np.savez("studio.npz", **stored)
    np.savez("street.npz", **stored | {"image_embeddings": stored["image_embeddings"].astype(np.float16)})
    (table := pl.read_csv("labels.csv")).drop("split").write_csv("street.csv")
    orch("sweep", transfer(tmp_path, path)).succeeded()
    sweep = transfer(tmp_path, path, studio={"accept_leaks": True})
    said = orch("sweep", sweep, "--set", "datasets.street.path=street.csv").refused().err
    assert f"{(table['split'] != 'test').sum()} test images with the same embedding" in said and "'studio'" in said


def test_train_from_finds_identical_files_and_shared_groups(orch, tmp_path, stored):
    pl.read_csv("labels.csv").with_columns(patient="image", shop=pl.lit("s1")).write_csv("labels.csv")
    shops, patients = ({"columns": {"group": heading}} for heading in ("shop", "patient"))
    assert "same group" in orch("sweep", transfer(tmp_path, studio=shops, **shops)).refused().err
    orch("sweep", transfer(tmp_path, studio=shops, **patients)).succeeded()
    write_image(tmp_path / first_of("train"), seed=0)
    write_image(tmp_path / "street" / first_of("test"), seed=0)
    transfer(tmp_path, "{dataset}.npz", images="street")
    for name in ("studio", "street"):
        np.savez(f"{name}.npz", **stored)
    assert f"= studio:{first_of('train')} (train)" in orch("sweep", "sweep.yaml").refused().err


def test_a_benchmark_runs_as_it_was_published(orch, tmp_path):
    rows = write_waterbirds(tmp_path / "birds")
    home, vectors = next((tmp_path / "birds").iterdir()), np.random.default_rng(0).normal(size=(len(rows), 4))
    shutil.copy(home / rows[0][0], home / rows[3][0])
    vectors[[3, 7]] = vectors[:2]
    np.savez("mine.npz", images=[row[0] for row in rows], image_embeddings=vectors)
    keys = {"datasets": {"birds": {"format": "waterbirds", "path": "birds"}}}
    keys["experiments"] = {"main": {"task": "robustness", "methods": ["int_prim"]}}
    orch("sweep", write_sweep(tmp_path, **keys)).succeeded()
    kept = str(record_of(tmp_path)["warnings"])
    assert "1 test image with the same content" in kept and "1 test image with the same embedding" in kept
    write_study(tmp_path, **keys)
    assert "1 test image with the same content" in orch("data", "check", "sweep.yaml").succeeded().out


@pytest.mark.slow
def test_a_leak_that_shows_only_in_the_embeddings_stops_the_run(orch, tmp_path):
    write_study(tmp_path, experiments=ONE_FIT)
    (tmp_path / first_of("test")).write_bytes((tmp_path / first_of("train")).read_bytes() + b"\0")
    said = " ".join(orch("sweep", "sweep.yaml").refused().err.split())
    assert "1 test image with the same embedding" in said and first_of("test") in said
    assert not list(tmp_path.glob("results/*/metrics.parquet")) or metrics_of(tmp_path)["value"].is_null().all()
    assert_stopped(orch, "1 test image with the same embedding")
    orch("sweep", "sweep.yaml", "--set", "datasets.toy.accept_leaks=true").succeeded()


@pytest.mark.slow
def test_one_file_of_vectors_serves_two_datasets_only_if_they_have_the_same_images(orch, tmp_path, stored):
    (tmp_path / "other").mkdir()
    shutil.copy("labels.csv", "other")
    datasets = {"a": TABLE, "b": TABLE | {"path": "other/labels.csv"}}
    write_sweep(tmp_path, datasets=datasets, experiments=ONE_FIT)
    for only in ([], ["--only", "dataset=b"]):
        said = " ".join(orch("sweep", "sweep.yaml", *only).refused().err.split())
        assert "mine.npz" in said and "other/" in said and "{dataset}" in said
    orch("sweep", "sweep.yaml", "--set", "datasets.b.images=.").succeeded()


def test_intervals_are_of_groups_if_the_table_names_them(orch, tmp_path, stored):
    pl.read_csv("labels.csv").with_columns(patient=pl.format("{}{}{}", "attr", "obj", "split")).write_csv("labels.csv")
    found = []
    for group in (None, "patient"):
        orch("sweep", sweep_of(tmp_path, columns={"group": group})).succeeded()
        found.append(metrics_of(tmp_path).filter(metric="pair_acc").row(0, named=True))
    assert found[0]["value"] == found[1]["value"]
    assert found[1]["high"] - found[1]["low"] > found[0]["high"] - found[0]["low"]


def test_a_copy_with_another_label_cannot_make_an_unseen_pair_seen(orch, tmp_path, stored):
    table, original = pl.read_csv("labels.csv"), first_of("train")
    unseen = table.filter(split="test").join(table.filter(split="train"), ["attr", "obj"], how="anti")[:1]
    pl.concat([table, unseen.with_columns(image=pl.lit("copy.png"), split=pl.lit("train"))]).write_csv("labels.csv")
    for name in (original, "copy.png"):
        write_image(tmp_path / name, seed=0)
    said = " ".join(orch("sweep", sweep_of(tmp_path)).refused().err.split())
    assert f"copy.png (train) = {original} (train), labelled '{unseen['attr'][0]} {unseen['obj'][0]}'" in said
