"""A study over several splits of one dataset, from the sweep file to the report."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from orchestrator import load_run, predictions
from orchestrator.runs.scores import scores_of
from tests.support.command import embedded_counts, metrics_of, record_of, statuses
from tests.support.study import write_study
from tests.support.synthetic import write_sweep

METHODS = ["zs_pair", "gde_pair", "ridge_probe"]


def write(folder, seed, **experiment):
    dataset = {"format": "table", "path": "labels.csv", "resplit": True, "seed": seed}
    return write_sweep(folder, datasets={"toy": dataset}, experiments={"main": {"methods": METHODS} | experiment})


def values(frame, **columns):
    return frame.filter(**columns).sort("method", "metric").select("method", "metric", "value").rows()


@pytest.mark.slow
def test_each_split_gives_what_its_seed_gives_alone(orch, tmp_path, stored):
    orch("sweep", write(tmp_path, [4, 1, 2], weighting="alignment", world="closed")).succeeded()
    together = metrics_of(tmp_path)
    assert values(together, split_seed=1) != values(together, split_seed=2)
    assert sorted(path.name for path in tmp_path.glob("results/test/splits/*")) == [
        f"toy-seed{n}.parquet" for n in (1, 2, 4)
    ]
    tested = predictions(load_run(), method="gde_pair", split_seed=2)
    assert tested["image"].equals(
        pl.read_parquet("results/test/splits/toy-seed2.parquet").filter(split="test")["image"]
    )

    orch("sweep", write(tmp_path, 2, weighting="alignment", world="closed")).succeeded()
    assert set(statuses(tmp_path)) == {"cached"}
    orch("sweep", "sweep.yaml", "--force").succeeded()
    assert values(metrics_of(tmp_path), task="czsl") == values(together, split_seed=2)
    assert metrics_of(tmp_path)["split_seed"].is_null().all()


def test_the_report_gives_the_mean_and_the_paired_differences(orch, tmp_path, stored):
    orch("sweep", write(tmp_path, [0, 1, 2], shots=[1], seeds=2)).succeeded()
    rows = metrics_of(tmp_path).filter(metric="hm_exact").group_by("method", "split_seed").agg(pl.mean("value"))
    first, second = (rows.filter(method=name).sort("split_seed")["value"].to_numpy() for name in METHODS[:2])
    ours, theirs, _ = scores_of(load_run())
    assert (theirs.values["hm_exact"], theirs.spread("hm_exact")) == pytest.approx((second.mean(), second.std(ddof=1)))
    counts = [split["images"] for split in record_of(tmp_path)["data"][0]["splits"].values()]
    variance = (1 / 3 + np.mean([own["test"] / own["train"] for own in counts])) * (first - second).var(ddof=1)
    expected = stats.t.interval(0.95, 2, (first - second).mean(), np.sqrt(variance))
    assert ours.minus(theirs, "hm_exact")[1:] == pytest.approx(expected)
    assert "in the first of 3 splits" in (out := orch("report").succeeded().out) and "behind" in out
    out = orch("report", "--full").succeeded().out
    assert f"{second.mean():.2f}±{second.std(ddof=1):.2f}" in out and " of 3" in out
    for form in ("markdown", "latex", "csv", "html"):
        assert "ridge" in orch("report", "--format", form).succeeded().out


@pytest.mark.slow
def test_images_are_embedded_once_and_one_split_can_be_selected(orch, tmp_path):
    dataset = {"format": "table", "path": "labels.csv", "resplit": True, "seed": [0, 1]}
    datasets = {"toy": dataset, "again": dataset | {"seed": 5}}
    count = write_study(tmp_path, datasets=datasets, experiments={"main": {"methods": "int_prim"}})
    orch("sweep", "sweep.yaml").succeeded()
    assert sum(embedded_counts(tmp_path)) == count
    assert (
        "--only split_seed=0 or 1"
        in orch("fit", "sweep.yaml", "--output", "m.safetensors", "--only", "dataset=toy", "--keep-split").refused().err
    )
    orch("fit", "sweep.yaml", "--output", "m.safetensors", "--only", "split_seed=1").succeeded()
    assert "seed 1: test" in orch("data", "check", "sweep.yaml").succeeded().out


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"seed": []}, "1 to 100 seeds"),
        ({"seed": [0, -1]}, "seed"),
        ({"seed": [0, 1]}, "resplit: true"),
        ({"min_per_pair": 0}, "min_per_pair"),
        ({"min_per_pair": 99}, "Lower it"),
        ({"min_per_pair": 5, "max_per_pair": 2}, "must not be more"),
        ({"resplit": "perhaps"}, "resplit"),
        ({"resplit": True, "unseen_pairs": []}, "empty"),
        ({"resplit": True, "unseen_pairs": ["a0 o99"]}, "no image has that pair"),
        ({"where": "summer"}, "where"),
        ({"where": {"attr": []}}, "a list of values"),
        ({"columns": {"group": "patient"}}, "patient"),
        ({"train_from": "toy"}, "itself"),
        ({"train_from": "other"}, "not one of the sweep's datasets"),
        ({"prompts": {"pair": []}}, "1 to 200 templates"),
        ({"prompts": {"pair": ["{attr} {obj}", "a {obj}"]}}, "must hold"),
    ],
)
def test_a_bad_value_is_refused_before_any_work(orch, tmp_path, stored, keys, words):
    write_sweep(tmp_path, datasets={"toy": {"format": "table", "path": "labels.csv"} | keys})
    assert words in " ".join(orch("sweep", "sweep.yaml").refused().err.split())
    assert not (tmp_path / "results").exists()
