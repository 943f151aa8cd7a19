"""The reproduction of the paper and the strength of the default baselines, on the real benchmarks' embeddings."""

import polars as pl
import pytest

import orchestrator
from benchmarks import reproduction
from tests.support.command import ROOT, metrics_of
from tests.support.synthetic import write_sweep


@pytest.fixture
def benchmarks(reference, monkeypatch):
    """The folder of the benchmarks' labels and embeddings."""
    monkeypatch.setenv("ORCH_DATA", str(folder := reference / "data/benchmarks"))
    return folder


def sweep_on_stored_clip(orch, benchmarks, name, *only):
    model = f"--set=models.clip-l={{encoder: precomputed, path: '{benchmarks}/{{dataset}}/clip-l.npz'}}"
    only = [f"--only={each}" for each in ("model=clip-l", *only)]
    orch("sweep", ROOT / f"sweeps/{name}.yaml", "--local", model, *only).succeeded()
    return orchestrator.load_run(name)


def test_the_evidence_quotes_the_published_figures_and_says_what_made_ours():
    evidence, published = pl.read_csv(reproduction.EVIDENCE), pl.read_csv(ROOT / "results/published.csv")
    both = evidence.join(published, on=reproduction.KEYS, nulls_equal=True)
    assert len(both) == len(evidence) > 0 and both["paper"].to_list() == both["value"].to_list()
    assert len(evidence.drop_nulls(["ours", "commit", "machine", "command"])) == len(evidence)


@pytest.mark.slow
def test_the_papers_accuracies_with_clip(benchmarks, orch):
    found = reproduction.compared(sweep_on_stored_clip(orch, benchmarks, "paper", "dataset=ut-zappos,waterbirds"), {})
    accuracies = found.drop_nulls("method").with_columns(apart=pl.col("ours") - pl.coalesce("exchanged", "paper"))
    assert len(accuracies) == 40 and accuracies["exchanged"].count() == 2 and accuracies["apart"].abs().max() < 0.5
    recorded = found.join(pl.read_csv(reproduction.EVIDENCE), on=reproduction.KEYS, nulls_equal=True)
    assert len(recorded) == len(found) and (recorded["ours"] - recorded["ours_right"]).abs().max() < 0.11
    assert "exchange" in orch("report", "--against", "paper").succeeded().out


@pytest.mark.slow
def test_the_default_baselines_are_as_strong_as_the_literatures(benchmarks, orch):
    only = "dataset=ut-zappos", "world=open", "method=linear_probe,gls_pair"
    rows = sweep_on_stored_clip(orch, benchmarks, "baselines", *only).metrics.filter(metric="hm_field")
    found = dict(rows.select("method", "value").rows())
    assert found["linear_probe"] >= 45 and found["gls_pair"] >= 33


@pytest.mark.slow
def test_afr_needs_no_group_label_of_a_training_image(benchmarks, orch, tmp_path):
    table = pl.read_csv(benchmarks / "waterbirds/metadata.csv")
    table.with_columns(place=pl.when(pl.col("split") != 0).then("place")).write_csv(tmp_path / "metadata.csv")
    sweep = write_sweep(
        tmp_path,
        models={"dino": {"encoder": "precomputed", "path": str(benchmarks / "waterbirds/dinov2-l.npz")}},
        datasets={"birds": {"format": "waterbirds", "path": "metadata.csv"}},
        experiments={"main": {"task": "robustness", "weighting": "afr", "methods": "linear_probe"}},
    )
    orch("sweep", sweep).succeeded()
    (row,) = metrics_of(tmp_path).filter(metric="worst_group_acc").to_dicts()
    assert row["value"] >= 80 and row["group_labels"] == "choosing"
