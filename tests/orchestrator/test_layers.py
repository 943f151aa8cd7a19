"""Inner layers and `fused_pair` in sweeps: the plan, the cache, exported files and the report."""

import io
import json
import re

import numpy as np
import polars as pl
import pytest

from orchestrator import load_run, predictions, run_sweep
from tests.support.command import embedded_counts, metrics_of, statuses
from tests.support.synthetic import make_labels, write_images, write_sweep


@pytest.fixture
def layered(tmp_path, stored):
    """The `stored` file, with two layers."""
    output = stored["image_embeddings"]
    np.savez(tmp_path / "mine.npz", **stored, layer_2=output[:, :6] + 1, layer_10=output[:, 3:] ** 2)


@pytest.mark.slow
def test_layers_are_cached_one_by_one_exported_and_used_to_predict(orch, tmp_path, tiny_dinov2):
    count = len(write_images(tmp_path, make_labels(attrs=3, objs=3)))

    def sweep(layers, features, *options):
        model = {"encoder": "transformers", "name": str(tiny_dinov2), "layers": layers}
        write_sweep(tmp_path, models={"m": model}, experiments={"main": {"features": features, "methods": "gls_pair"}})
        assert orch("sweep", "sweep.yaml", *options).status == 0
        return embedded_counts(tmp_path), statuses(tmp_path)

    assert sweep([1], ["output", "all"]) == ([count], ["computed", "computed"])
    outputs = list(tmp_path.glob("cache/v1/embeddings/*/images-*/*"))
    assert sweep([], "output") == ([], ["cached"])
    assert sweep([1, 2], ["output", "layer_1"]) == ([], ["cached", "computed"])
    assert sweep([1, 2], ["output", "layer_1", "all"]) == ([count], ["cached", "cached", "computed"])
    assert list(tmp_path.glob("cache/v1/embeddings/*/images-*/*")) == outputs
    encoded = metrics_of(tmp_path)

    assert orch("fit", "sweep.yaml", "--only", "features=all").status == 0
    assert (
        orch("embed", "sweep.yaml", "--output", "out").status
        == orch("embed", "sweep.yaml", "--output", "out").status
        == 0
    )
    expected = predictions(load_run("test"), features="all")
    for source in ("images", "out/toy/m.npz"):
        done = orch("predict", "model.safetensors", source, "--format", "csv", "--top", 1, "--cache", "new").succeeded()
        both = expected.join(pl.read_csv(io.StringIO(done.out)), on="image")
        assert len(both) == len(expected) and (both["calibrated_obj"] == both["obj_right"]).all()
    assert "must include" in orch("predict", "model.safetensors", "images", "--set", "layers=1").refused().err

    exported = run_sweep("sweep.yaml", overrides=["models.m={encoder: precomputed, path: out/toy/m.npz}"], quiet=True)
    assert exported["value"].equals(encoded["value"])


def test_features_in_the_plan(orch, tmp_path, layered):
    def plan(*options, **main):
        sweep = write_sweep(tmp_path, experiments={"main": {"methods": "gde_pair", "geometry": "spherical"} | main})
        cells = json.loads(orch("sweep", sweep, "--dry-run", "--json", *options).succeeded().out)["cells"]
        return [(cell["features"], cell["geometry"]) for cell in cells]

    everything = ["output", "Layer_2", "layer_3", "all"]
    assert plan(features=everything) == [("output", "spherical"), ("layer_2", "spherical"), ("all", "euclidean")]
    assert "the model's `layers` are 2, 10" in " ".join(
        orch("sweep", "sweep.yaml", "--dry-run").succeeded().out.split()
    )
    assert plan("--only", "features=layer_2", features=everything) == [("layer_2", "spherical")]
    assert plan("--set", "models.mine.layers=10", features=["layer_2", "layer_10"]) == [("layer_10", "spherical")]
    for key, value, message in (
        ("experiments.main.features", "layer_0", "Did you mean 'layer_6'"),
        ("experiments.main.features", "6", "Choose from: output, all, layer_6"),
        ("experiments.main.features", "layer_4", "the model's `layers` are 2, 10"),
        ("experiments.main.text_share", "1.5", "less than or equal to 1"),
        ("models.mine.layers", "[2, 3]", "no array `layer_3`"),
    ):
        assert message in orch("sweep", "sweep.yaml", "--set", f"{key}={value}").refused().err


def test_a_broken_layer_is_refused_only_if_it_is_used(orch, tmp_path, stored):
    np.savez(tmp_path / "mine.npz", **stored, layer_1=stored["image_embeddings"][1:])
    assert orch("sweep", write_sweep(tmp_path, experiments={"main": {"methods": "gde_pair"}})).status == 0
    done = orch("sweep", "sweep.yaml", "--set", "experiments.main.features=all").refused()
    assert "`layer_1` must be numbers, one row for each" in done.err


@pytest.mark.slow
def test_the_report_has_a_row_for_each_value_of_features_and_a_figure_by_depth(orch, tmp_path, layered):
    features, methods = ["layer_10", "output", "layer_2", "all"], ["zs_pair", "gls_pair", "fused_pair"]
    experiments = {
        "main": {"features": features, "methods": methods},
        "shape": {"task": "analysis", "features": features},
    }
    metrics = run_sweep(write_sweep(tmp_path, experiments=experiments), quiet=True)
    assert metrics.filter(metric="variance")["value"].n_unique() == 4
    assert metrics.filter(method="fused_pair")["text_share"].null_count() == 0
    text = orch("report", "--experiment", "main", "--format", "markdown", "--figures", "f").succeeded().out
    rows = [line for line in text.partition("## Results")[2].splitlines() if re.match(r"\| (mine)? \|.*\d \|", line)]
    assert len(rows) == 4 and not any("|  |" in row.split("|", 3)[3] for row in rows)
    assert (tmp_path / "f/depth-main-toy-open.pdf").exists()


def test_adding_fused_pair_recomputes_no_other_method_and_needs_text(orch, tmp_path, stored):
    run_sweep(write_sweep(tmp_path, experiments={"main": {"methods": "gls_pair"}}), quiet=True)
    run_sweep(write_sweep(tmp_path, experiments={"main": {"methods": ["gls_pair", "fused_pair"]}}), quiet=True)
    assert statuses(tmp_path) == ["cached", "computed"]
    np.savez(tmp_path / "mine.npz", images=stored["images"], image_embeddings=stored["image_embeddings"])
    assert "fused_pair for mine (the model has no text" in orch("sweep", "sweep.yaml").succeeded().out


@pytest.mark.slow
def test_on_the_fashion_photographs_layers_and_text_help(tmp_path, reference):
    folder = reference / "data/fashion"
    models = {name: {"encoder": "precomputed", "path": folder / f"{name}.npz"} for name in ("dinov2-small", "siglip-b")}
    experiments = {
        "layers": {"models": "dinov2-small", "features": "all", "methods": "gls_pair"},
        "text": {"models": "siglip-b", "shots": 1, "methods": "fused_pair"},
        "needless": {"models": "siglip-b", "methods": "fused_pair"},
    }
    datasets = {"fashion": {"format": "table", "path": folder / "labels.csv"}}
    metrics = run_sweep({"models": models, "datasets": datasets, "experiments": experiments}, results=tmp_path)
    means = dict(metrics.filter(metric="hm_exact").group_by("experiment").agg(pl.mean("value")).rows())
    assert means["layers"] >= 51 and means["text"] >= 56 and means["needless"] >= 62.6
