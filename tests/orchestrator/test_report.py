import json
import re

import pytest

from tests.support.command import metrics_of
from tests.support.synthetic import write_sweep

NAME = "[red]x\x1b[2J:smile:"


@pytest.fixture
def run(orch, tmp_path, shared_ray, stored):
    experiments = {
        "main": {
            "geometry": ["native", "hyperbolic"],
            "weighting": ["alignment", "sample"],
            "whitening": ["none", "paper"],
        },
        "groups": {"task": "robustness"},
        "shape": {"task": "analysis"},
    }
    models = {NAME: {"encoder": "precomputed", "path": "mine.npz"}}
    assert orch("sweep", write_sweep(tmp_path, models=models, experiments=experiments)).status == 0
    return metrics_of(tmp_path)


@pytest.mark.parametrize("width", [60, 80, 160])
def test_every_value_is_shown_whole_within_the_width(orch, run, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    out = orch("report").out
    assert max(map(len, out.splitlines())) <= width and "…" not in out
    for metric in ("hm", "unseen", "hm_exact", "worst_group_acc"):
        values = run.filter(metric=metric)["value"]
        assert all(f"{value:.2f}" in out for value in values)
        assert f"{values.max():.2f}**" in out or values.n_unique() == 1
    assert re.search(r"\bhm\b", out).start() < out.index("unseen") < out.index("hm_exact")
    assert "[red]x\\x1b[2J:smile:" in out and "\x1b" not in out


def test_other_metrics_on_request(orch, run):
    out = orch("report", "test", "--metric", "gap").out
    assert f"{run.filter(metric='gap')['value'].min():.2f}**" in out and "unseen" not in out
    assert "Did you mean 'auc'" in orch("report", "--metric", "aux").err


def test_a_run_that_cannot_be_read(orch, run, tmp_path):
    def refusal(*arguments):
        done = orch("report", *arguments)
        assert done.status == 2
        return done.err

    assert "no runs here" in refusal("--results", "elsewhere")
    assert "Did you mean 'test'" in refusal("tset")
    (tmp_path / "results/test/metrics.parquet").write_bytes(b"")
    assert "metrics.parquet: missing or damaged" in refusal()
    (tmp_path / "results/test/run.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade orch" in refusal()
    assert orch("sweep", "sweep.yaml").status == 2
