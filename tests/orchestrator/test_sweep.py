"""Sweeps of stored embeddings on a real Ray: results, the result cache, and the run's folder."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tasks.study.settings import Settings
from tests.support.command import heavy_imports, metrics_of, record_of, statuses
from tests.support.dense import DenseCell, dense_metrics
from tests.support.synthetic import make_embeddings, make_labels, write_sweep

pytestmark = pytest.mark.usefixtures("shared_ray", "stored")


def grid(**axes):
    return {"main": {"methods": "gde_pair", **axes}}


def test_the_table_of_metrics(orch, tmp_path):
    experiments = {"main": {"weighting": "alignment"}, "groups": {"task": "robustness"}, "shape": {"task": "analysis"}}
    done = orch("sweep", write_sweep(tmp_path, experiments=experiments))
    assert done.status == 0 and "3 computed, 0 cached, 0 failed" in done.out
    table = metrics_of(tmp_path)
    texts = ["experiment", "task", "model", "dataset", "geometry", "weighting", "whitening", "base_point"]
    texts += ["world", "method", "metric", "cell", "feasibility", "source", "features", "group_labels"]
    numbers = ["value", "low", "high", "temperature", "shrinkage", "strength", "gls_shrinkage", "feasibility_threshold"]
    numbers += ["text_share", "linear_penalty", "ridge_penalty", "afr_gamma"]
    assert dict(table.schema) == dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64) | dict.fromkeys(
        ["shots", "seed", "split_seed", "method_seed", "knn_k"], pl.Int64
    )
    assert table.select("experiment", "cell", "world", "method", "metric").is_unique().all()
    shown = table.select("task", "method", "weighting", "base_point", "world", "temperature").unique().rows()
    assert {
        ("czsl", "zs_pair", None, None, "open", None),
        ("czsl", "gde_pair", "alignment", "weighted", "open", 0.09),
        ("robustness", "int_prim", "uniform", "weighted", None, None),
        ("analysis", None, "uniform", "weighted", None, None),
    } <= set(shown)

    labels = make_labels()
    oracle = DenseCell(
        Settings(
            geometry="euclidean", weighting="alignment", whitening="none", base_point="weighted", temperature=0.09
        ),
        *make_embeddings(labels),
    )
    for method in ("zs_pair", "zs_prim", "gde_pair"):
        expected = dense_metrics(
            oracle.scores(method, "open"), labels.pairs_of("test"), labels.mask("train").ravel(), 6
        )
        found = dict(table.filter(experiment="main", method=method).select("metric", "value").rows())
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    record = record_of(tmp_path)
    assert (record["format_version"], record["status"], record["failures"]) == (1, "finished", [])
    assert record["weights"][0]["revision"].startswith("sha256:")
    assert record["versions"]["torch"] and record["hardware"]["nodes"][0]["cpus"] == 2


@pytest.mark.slow
def test_only_what_is_new_is_computed(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments=grid())).succeeded()
    first = metrics_of(tmp_path)
    assert heavy_imports("sweep", "sweep.yaml", cwd=tmp_path) == []
    assert heavy_imports("report", cwd=tmp_path) == []
    assert statuses(tmp_path) == ["cached"]
    assert_frame_equal(metrics_of(tmp_path), first)

    sweep = write_sweep(tmp_path, experiments=grid(weighting=["uniform", "sample"]))
    assert [
        cell["cached"] for cell in json.loads(orch("sweep", sweep, "--dry-run", "--json").succeeded().out)["cells"]
    ] == [
        True,
        False,
    ]
    orch("sweep", sweep).succeeded()
    assert statuses(tmp_path) == ["cached", "computed"]
    orch("sweep", sweep, "--force").succeeded()
    assert statuses(tmp_path) == ["computed", "computed"]


def test_names_are_no_part_of_a_cache_key(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments=grid())).succeeded()
    (tmp_path / "mine.npz").rename(tmp_path / "other.npz")
    orch(
        "sweep",
        write_sweep(tmp_path, experiments=grid(), models={"new": {"encoder": "precomputed", "path": "other.npz"}}),
    ).succeeded()
    assert statuses(tmp_path) == ["cached"]


@pytest.mark.parametrize("changed", ["labels", "embeddings"])
def test_changed_data_is_recomputed_and_the_earlier_run_kept(orch, tmp_path, stored, changed):
    sweep = write_sweep(tmp_path, experiments=grid())
    orch("sweep", sweep).succeeded()
    first = metrics_of(tmp_path)
    if changed == "labels":
        (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("a0,", "a1,", 9))
    else:
        np.savez(tmp_path / "mine.npz", **stored | {"image_embeddings": stored["image_embeddings"][:, :3]})
    orch("sweep", sweep).succeeded()
    assert statuses(tmp_path) == ["computed"]
    (copy,) = (tmp_path / "results/test/earlier").iterdir()
    assert_frame_equal(pl.read_parquet(copy / "metrics.parquet"), first)


def test_a_narrowed_rerun_keeps_the_other_rows_unless_they_are_out_of_date(orch, tmp_path, stored):
    sweep = write_sweep(tmp_path, experiments=grid(weighting=["uniform", "sample"]))
    orch("sweep", sweep, "--only", "weighting=sample").succeeded()
    assert statuses(tmp_path) == ["pending", "computed"]
    orch("sweep", sweep, "--only", "weighting=uniform", "--cache", "elsewhere").succeeded()
    assert statuses(tmp_path) == ["computed", "kept"]
    assert set(metrics_of(tmp_path)["weighting"]) == {"uniform", "sample"}
    np.savez(tmp_path / "mine.npz", **stored | {"image_embeddings": stored["image_embeddings"][:, :3]})
    orch("sweep", sweep, "--only", "weighting=uniform").succeeded()
    assert set(metrics_of(tmp_path)["weighting"]) == {"uniform"}


def test_a_failed_cell_is_recorded_and_the_others_finish(orch, tmp_path, stored):
    np.savez(tmp_path / "mine.npz", **stored | {"image_embeddings": np.ones_like(stored["image_embeddings"])})
    sweep = write_sweep(tmp_path, experiments=grid(whitening=["paper", "none"]))
    done = orch("sweep", sweep, "--set", "datasets.toy.accept_leaks=true")
    assert done.status == 1 and "whitening needs" in done.err
    assert statuses(tmp_path) == ["failed", "computed"]
    assert "points.py" in record_of(tmp_path)["failures"][0]["traceback"]
    assert set(metrics_of(tmp_path)["whitening"]) == {"none"}
    assert "failed: mine/toy/euclidean/uniform/whitened: whitening needs" in orch("report").succeeded().out


def test_the_run_says_which_concepts_have_no_training_image(orch, tmp_path):
    table = (tmp_path / "labels.csv").read_text()
    (tmp_path / "labels.csv").write_text(table.replace("a0,o0,test", "rare,o0,test"))
    done = orch("sweep", write_sweep(tmp_path, experiments=grid())).succeeded()
    assert f"{table.count('a0,o0,test')} test image" in done.err and "attribute rare" in done.err
    assert "attribute rare" in orch("report").succeeded().out


def test_a_sweeps_name_cannot_leave_the_results_folder(orch, tmp_path):
    assert orch("sweep", write_sweep(tmp_path, name="../a/b", experiments=grid())).status == 0
    assert len(list((tmp_path / "results").glob("*/run.json"))) == 1
    assert orch("report", "../a/b").succeeded().out.startswith("../a/b: 1 cell")


def test_the_curves_are_kept_and_reach_the_reported_harmonic_means(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments=grid())).succeeded()
    curves, values = (
        pl.read_parquet(tmp_path / "results/test/curves.parquet"),
        dict(metrics_of(tmp_path).select("metric", "value").rows()),
    )
    for calibration, metric in (("paper", "hm"), ("field", "hm_field"), ("exact", "hm_exact")):
        seen, unseen = curves.filter(calibration=calibration).select("seen", "unseen")
        assert (2 * seen * unseen / (seen + unseen)).max() == pytest.approx(values[metric])


def test_a_split_that_was_made_is_saved_as_a_table(orch, tmp_path):
    pl.read_csv(tmp_path / "labels.csv").drop("split").write_csv(tmp_path / "labels.csv")
    assert "made with seed 0" in orch("sweep", write_sweep(tmp_path, experiments=grid())).succeeded().err
    made = metrics_of(tmp_path)["value"]
    saved = {"toy": {"format": "table", "path": "results/test/splits/toy.parquet", "images": "."}}
    assert not orch("sweep", write_sweep(tmp_path, experiments=grid(), datasets=saved)).succeeded().err
    assert metrics_of(tmp_path)["value"].equals(made)
