"""Choosing settings by trials on the validation split."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tasks.model.vector_scoring import evaluate_cell
from tasks.study.settings import Evaluation, Settings
from tests.support.command import heavy_imports, metrics_of, statuses
from tests.support.synthetic import make_embeddings, make_labels, stored_arrays, write_sweep, write_table

LABELS = make_labels(attrs=6, objs=7, most=9)
INPUTS = make_embeddings(LABELS, noise=1.5)


@pytest.fixture(autouse=True)
def files(tmp_path):
    np.savez(tmp_path / "mine.npz", **stored_arrays(write_table(tmp_path, LABELS), *INPUTS))


def tuned(temperatures):
    grid = {"weighting": "alignment", "whitening": "paper", "methods": ["gde_pair", "int_prim"]}
    grid |= {"temperature": {"tune": temperatures}, "strength": {"tune": {"low": 0, "high": 1, "samples": 2}}}
    return {
        "main": grid | {"world": ["open", "closed"]},
        "groups": grid | {"task": "robustness"},
        "plain": {"methods": "gde_prim"},
    }


def trials_of(folder):
    return pl.read_parquet(folder / "results/test/trials.parquet")


def direct(row, split):
    settings = Settings(
        geometry="euclidean",
        weighting="alignment",
        whitening="paper",
        base_point="weighted",
        temperature=row["temperature"],
        shrinkage=0.1,
        strength=row["strength"],
    )
    return evaluate_cell(settings, [Evaluation(row["task"], row["method"], row["world"])], *INPUTS, split=split)[
        0
    ].metrics


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.slow
def test_each_method_and_world_takes_its_best_trial_on_validation_data(orch, tmp_path):
    done = orch("sweep", sweep := write_sweep(tmp_path, experiments=tuned([0.02, 1])))
    assert done.status == 0
    trials, table = trials_of(tmp_path), metrics_of(tmp_path)
    assert dict(trials.select("task", "metric").rows()) == {"czsl": "auc_exact", "robustness": "worst_group_acc"}
    searches = trials.partition_by("task", "method", "world")
    assert [len(search) for search in searches] == [4] * 5
    for search in searches:
        scores = [direct(row, "val")[row["metric"]] for row in search.to_dicts()]
        assert search["value"].to_list() == pytest.approx(scores)
        assert search["chosen"].arg_true().to_list() == [np.argmax(scores)]
        best = search.filter("chosen")
        rows = table.join(
            best, on=["cell", "task", "method", "world", "temperature", "strength"], how="semi", nulls_equal=True
        )
        assert dict(rows.select("metric", "value").rows()) == pytest.approx(direct(best.to_dicts()[0], "test"))
    assert trials.filter("chosen").select("temperature", "strength").n_unique() > 1
    assert (
        "toy, closed world\n    mine GDE-Pair: temperature"
        in orch("report", "--full", "--only", "task=czsl").succeeded().out
    )

    assert heavy_imports("sweep", sweep, cwd=tmp_path) == []
    orch("sweep", sweep, "--only", "experiment=plain", "--cache", "other").succeeded()
    assert statuses(tmp_path) == ["kept", "kept", "computed"]
    assert_frame_equal(trials_of(tmp_path), trials)
    assert_frame_equal(metrics_of(tmp_path), table)
    assert "ran 2 trials" in orch("sweep", write_sweep(tmp_path, experiments=tuned([0.02, 0.1, 1]))).succeeded().out

    pairs, test = LABELS.pairs.copy(), LABELS.rows("test")
    pairs[test] = np.random.default_rng(0).permutation(pairs[test])
    write_table(tmp_path, type(LABELS)(LABELS.attrs, LABELS.objs, pairs, LABELS.splits))
    orch("sweep", write_sweep(tmp_path, experiments=tuned([0.02, 1]))).succeeded()
    assert_frame_equal(trials_of(tmp_path), trials)
    assert not metrics_of(tmp_path).equals(table)


def test_without_validation_images_tuning_uses_the_training_images_or_stops(orch, tmp_path):
    table = pl.read_csv("labels.csv").filter(pl.col("split") != "val")
    table.write_csv("labels.csv")
    orch("sweep", write_sweep(tmp_path, experiments=tuned([0.1, 1]))).succeeded()
    trials = pl.read_parquet("results/test/trials.parquet")
    assert trials["value"].is_not_null().all() and set(trials["metric"]) == {"auc_exact", "worst_group_acc"}
    pl.concat([table.filter(split="train").head(1), table.filter(split="test")]).write_csv("labels.csv")
    assert "tuning has no images to choose on" in orch("sweep", "sweep.yaml").refused().err


def test_the_plan_shows_what_is_tuned(orch, tmp_path):
    grid = {"whitening": "paper", "shrinkage": [0.5, {"tune": [0, 1]}]}
    out = (
        orch("sweep", write_sweep(tmp_path, experiments={"a": grid, "b": grid | {"task": "analysis"}}), "--dry-run")
        .succeeded()
        .out
    )
    assert out.count("shrinkage 0.5") == 2 and out.count("shrinkage tuned") == 1 and "no accuracy to tune by" in out
