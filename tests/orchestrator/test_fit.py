"""`orch fit` and `orch predict`, and a user's own methods, through the Python API's sweeps."""

import io
import json

import polars as pl
import pytest
import safetensors.numpy

from orchestrator import InputError, SweepError, load_run, predictions, run_sweep
from tests.support.command import statuses
from tests.support.study import write_study
from tests.support.synthetic import write_sweep

OWN = """
import torch

class Concepts:
    def fit(self, primitives):
        self.geometry, self.means = primitives.geometry, {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return SIGN * self.geometry.pairwise_similarity(points, self.means[kind])

class Pairs:
    def fit(self, primitives):
        self.inner = Concepts()
        self.inner.fit(primitives)

    def pair_scores(self, points):
        return self.inner.concept_scores(points, "attr")[:, :, None] + self.inner.concept_scores(points, "obj")[:, None]

class Equal:
    def weights(self, points, pairs):
        return SIGN * torch.ones(len(pairs))

SIGN = 1
"""


def test_predict_reproduces_the_sweep_and_names_what_it_cannot_read(orch, tmp_path, monkeypatch):
    axes = {"geometry": "hyperbolic", "whitening": "paper", "feasibility": "primitives"}
    write_study(tmp_path, experiments={"main": {**axes, "methods": ["gls_pair", "int_prim"]}})
    assert "--only method=gls_pair or int_prim" in orch("fit", "sweep.yaml").refused().err
    assert "gls_shrinkage" in orch("fit", "sweep.yaml", "--only", "method=gls_pair").succeeded().out
    run_sweep("sweep.yaml", quiet=True)
    expected = predictions(load_run(), method="gls_pair")
    for kind, options in (("calibrated", ()), ("predicted", ("--bias", 0))):
        done = orch("predict", "model.safetensors", "images", "--format", "csv", *options).succeeded()
        found = expected.select("image").join(
            pl.read_csv(io.StringIO(done.out)).filter(rank=1), on="image", maintain_order="left"
        )
        assert found.select("attr", "obj").rows() == expected.select(f"{kind}_attr", f"{kind}_obj").rows()
    trained = set(pl.read_csv("labels.csv").filter(split="train").select("attr", "obj").rows())
    assert all(((attr, obj) in trained) == seen for attr, obj, seen in found.select("attr", "obj", "seen").rows())

    (tmp_path / "bad.jpg").write_text("<html>")
    done = orch("predict", "model.safetensors", "bad.jpg", "images/0.png", "gone.png", "--format", "jsonl", "--top", 2)
    assert done.status == 1 and "bad.jpg is not an image" in done.err and "gone.png is missing" in done.err
    assert json.loads(done.out)["image"] == "images/0.png" and len(json.loads(done.out)["predictions"]) == 2

    monkeypatch.setenv("ORCH_CACHE", str(tmp_path / "another user's"))
    assert "name its folder with --plugins" in orch("predict", "model.safetensors", "images").refused().err
    (tmp_path / "gains0.txt").write_text("1\n" * 48)
    assert "fitted with other weights" in orch("predict", "model.safetensors", "images", "--plugins", ".").refused().err


@pytest.mark.slow
def test_a_tuned_fit_of_stored_embeddings_and_files_that_are_none(orch, tmp_path, stored):
    main = {"task": "robustness", "whitening": "paper", "strength": {"tune": [0.1, 1]}, "methods": "gde_prim"}
    assert orch("fit", write_sweep(tmp_path, experiments={"main": main})).status == 0
    strength = run_sweep("sweep.yaml", cache="other", quiet=True)["strength"][0]
    assert f"strength {strength:g}" in orch("fit", "sweep.yaml").succeeded().out
    assert orch("predict", "model.safetensors", "mine.npz", "--top", 1, "--output", "labels.out.csv").status == 0
    both = predictions(load_run("test")).join(pl.read_csv("labels.out.csv"), on="image")
    assert len(both) and (both["predicted_obj"] == both["obj_right"]).all()
    assert "Give an .npz file" in orch("predict", "model.safetensors", "labels.csv").refused().err

    over_input = orch("predict", "model.safetensors", "mine.npz", "--output", "mine.npz", "--format", "csv")
    assert "one of the inputs" in over_input.refused().err
    assert "overwrite a run" in orch("fit", "sweep.yaml", "--output", "results/test/metrics.parquet").refused().err

    content = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "newer").write_bytes(content.replace(b'"orch.format_version":"5"', b'"orch.format_version":"9"'))
    (tmp_path / "cut").write_bytes(content[:-9])
    safetensors.numpy.save_file({"weight": stored["image_embeddings"]}, tmp_path / "foreign")
    for name, message in (
        ("newer", "format version 9"),
        ("cut", "damaged"),
        ("foreign", "no file of `orch fit`"),
        ("x", "x"),
    ):
        done = orch("predict", name, "mine.npz")
        assert done.status == 2 and message in done.err


@pytest.mark.slow
def test_own_methods_and_weightings_count_by_their_source(orch, tmp_path, stored):
    (tmp_path / "own.py").write_text(OWN)
    main = {"weighting": ["sample", "own:Equal"], "methods": ["int_prim", "own:Concepts", "own.py:Pairs"]}
    table = run_sweep(write_sweep(tmp_path, experiments={"main": main, "groups": main | {"task": "robustness"}}))
    values = (
        table.filter(pl.col("metric").is_in(["hm_exact", "avg_acc"])).group_by("metric").agg(pl.col("value").round(6))
    )
    assert [(len(own), len(set(own))) for own in values["value"].to_list()] == [(6, 1), (6, 1)]
    assert "own:Pairs" in orch("report").succeeded().out

    (tmp_path / "own.py").write_text(OWN.replace("SIGN = 1", "SIGN = -1"))
    with pytest.raises(SweepError, match="`weights` must return") as raised:
        run_sweep("sweep.yaml", only={"experiment": "main"})
    assert statuses(tmp_path)[:6] == ["cached", "computed", "computed", "failed", "failed", "failed"]
    found = dict(raised.value.run.metrics.filter(metric="pair_acc").select("method", "value").rows())
    assert found["own:Concepts"] < 5 < found["int_prim"]
    with pytest.raises(InputError, match="no method `fit`"):
        run_sweep("sweep.yaml", overrides=["experiments.main.methods=own:Equal"])


def test_few_shot_results_are_reported_as_mean_and_spread(orch, tmp_path, stored):
    main = {"shots": [1, "all"], "seeds": 3, "source": ["images", "texts"], "methods": "gde_pair", "top_k": 2}
    files = {"models": {"m": {"encoder": "precomputed", "path": tmp_path / "mine.npz"}}}
    table = run_sweep(
        files | {"datasets": {"d": {"format": "table", "path": "labels.csv"}}, "experiments": {"main": main}}
    )
    rows = table.filter(metric="hm_exact@2")
    assert rows.select("source", "shots", "seed").rows() == [
        *(("images", 1, n) for n in range(3)),
        ("images", None, None),
        ("texts", None, None),
    ]
    values = rows.filter(shots=1)["value"]
    assert f"{values.mean():.2f}±{values.std():.2f}" in orch("report", "--full", "--figures", "f").succeeded().out
    assert (tmp_path / "f/shots-main-d-open.pdf").exists()


@pytest.mark.slow
def test_a_narrowed_rerun_keeps_each_experiments_rows_though_a_plug_in_changes(tmp_path, stored):
    (tmp_path / "own.py").write_text(OWN)
    plain = {"methods": "int_prim"}
    sweep = write_sweep(
        tmp_path, experiments={"one": plain, "three": plain | {"top_k": 3}, "own": plain | {"weighting": "own:Equal"}}
    )
    before = run_sweep(sweep, results=tmp_path)
    (tmp_path / "own.py").write_text(OWN + "# changed")
    assert run_sweep(sweep, results=tmp_path, only={"experiment": "own"}).equals(before)
