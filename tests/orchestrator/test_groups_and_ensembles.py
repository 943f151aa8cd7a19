"""The table of accuracies by attribute, object and pair, and prompts with several templates."""

import numpy as np
import polars as pl
import pytest

from orchestrator import load_run, predictions
from tasks.datasets.prompts import Prompts
from tests.support.command import metrics_of
from tests.support.synthetic import make_labels, write_sweep


@pytest.mark.slow
def test_groups_agree_with_the_predictions_and_the_metrics(orch, tmp_path, stored):
    experiments = {"pairs": {"methods": "gde_pair"}, "objects": {"task": "robustness", "methods": "knn"}}
    orch("sweep", write_sweep(tmp_path, experiments=experiments)).succeeded()
    run, groups = load_run(), pl.read_parquet(path := tmp_path / "results/test/groups.parquet")
    found = predictions(run, method="gde_pair")
    for kind, keys in (("attr", ["attr"]), ("obj", ["obj"]), ("pair", ["attr", "obj"])):
        for column, prefix in (("accuracy", "predicted"), ("calibrated_accuracy", "calibrated")):
            right = (pl.col("attr") == pl.col(f"{prefix}_attr")) & (pl.col("obj") == pl.col(f"{prefix}_obj"))
            expected = found.group_by(keys).agg(pl.len(), 100 * right.mean().alias("right")).sort(keys)
            ours = groups.filter(method="gde_pair", kind=kind).sort(keys)
            assert ours["count"].to_list() == expected["len"].to_list()
            assert ours[column].to_list() == pytest.approx(expected[:, -1].to_list())
    worst = run.metrics.filter(metric="worst_group_acc")["value"].item()
    assert groups.filter(method="knn", kind="pair")["accuracy"].min() == pytest.approx(worst)

    pl.DataFrame({"mine": [1]}).write_parquet(path)
    assert "stays as it is" in orch("sweep", "sweep.yaml").succeeded().err
    assert pl.read_parquet(path).columns == ["mine"] and load_run().table("groups").equals(groups)


@pytest.mark.slow
def test_templates_are_averaged_as_unit_vectors(orch, tmp_path, stored):
    labels, random = make_labels(), np.random.default_rng(0)
    templates = ["a {attr} {obj}", "the {attr} {obj}", "one {attr} {obj}"]
    vectors = stored["text_embeddings"][:30] + random.normal(size=(3, 30, 10)) * 0.2
    vectors *= random.uniform(0.1, 10, (3, 30, 1))
    mean = (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).mean(axis=0)
    texts = Prompts(pair=[*templates, "mean {attr} {obj}"]).fill("pair", labels, range(30))
    np.savez(
        "mine.npz",
        **stored | {"texts": texts, "text_embeddings": np.concatenate([*vectors, mean]), "geometry": "spherical"},
    )
    experiments = {
        name: {"methods": "zs_pair", "prompts": {"pair": pair}}
        for name, pair in (("list", templates), ("mean", "mean {attr} {obj}"), ("first", templates[:1]))
    }
    orch("sweep", write_sweep(tmp_path, experiments=experiments)).succeeded()
    found = {name: metrics_of(tmp_path).filter(experiment=name)["value"].to_list() for name in experiments}
    assert found["list"] == pytest.approx(found["mean"]) and found["list"] != found["first"]
    for command in (["sweep", "sweep.yaml", "--dry-run"], ["data", "check", "sweep.yaml"]):
        assert "pair: 'a a0 o0', 'the a0 o0' (the mean of 3 templates)" in orch(*command).succeeded().out


def test_a_list_of_one_template_is_that_template():
    assert Prompts(pair=["a photo of a {attr} {obj}"]).definition() == Prompts().definition()
