"""Searching the tuned settings with Ray Tune's searchers, in place of a grid."""

import pytest
from polars.testing import assert_frame_equal

from orchestrator import load_run
from orchestrator.runs.trials import Trials
from tests.support.command import heavy_imports, metrics_of
from tests.support.synthetic import write_sweep

RANGES = {
    "whitening": "paper",
    "strength": {"tune": {"low": 0.1, "high": 1}},
    "shrinkage": {"tune": {"low": 0.001, "high": 1, "scale": "log"}},
    "weighting": "alignment",
    "temperature": {"tune": [0.03, 0.1]},
}
pytestmark = pytest.mark.usefixtures("stored")


def searching(folder, methods="gde_pair", **search):
    return write_sweep(folder, experiments={"main": RANGES | {"methods": methods, "search": search}})


def trials(method="gde_pair"):
    return load_run().table("trials").filter(method=method).select("strength", "shrinkage", "temperature", "value")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["optuna", "random"])
def test_the_seed_alone_decides_the_trials_so_a_search_resumes_and_grows(orch, tmp_path, monkeypatch, algorithm):
    def add_and_stop(*arguments, add=Trials.add):
        add(*arguments)
        added.append(True)
        if len(added) == 9:
            raise KeyboardInterrupt

    orch("sweep", searching(tmp_path, algorithm=algorithm, trials=18), "--cache", "whole").succeeded()
    whole, chosen, added = trials(), metrics_of(tmp_path), []
    assert whole.n_unique() == 18 and whole["strength"].is_between(0.1, 1).all()
    assert set(whole["temperature"]) == {0.03, 0.1} and whole["shrinkage"].min() < 0.02
    assert chosen.select("strength", "shrinkage").row(0) == whole.row(whole["value"].arg_max())[:2]
    with monkeypatch.context() as patch:
        patch.setattr(Trials, "add", add_and_stop)
        assert orch("sweep", searching(tmp_path, algorithm=algorithm, trials=14)).status == 130
    assert f"ran {14 - len(added)} trials" in orch("sweep", "sweep.yaml").succeeded().out
    assert_frame_equal(trials(), whole[:14])
    assert "ran 4 trials" in orch("sweep", searching(tmp_path, algorithm=algorithm, trials=18)).succeeded().out
    assert_frame_equal(metrics_of(tmp_path), chosen)
    both = searching(tmp_path, ["int_prim", "gde_pair"], algorithm=algorithm, trials=18)
    orch("sweep", both, "--cache", "both").succeeded()
    assert_frame_equal(trials(), whole)
    orch("sweep", searching(tmp_path, algorithm=algorithm, trials=4, seed=1)).succeeded()
    assert not set(trials()["strength"]) & set(whole["strength"][:4])


def test_planning_a_search_imports_no_ray_and_a_grid_needs_its_samples(orch, tmp_path):
    assert heavy_imports("sweep", searching(tmp_path, trials=30), "--dry-run", cwd=tmp_path) == []
    assert "`samples`" in orch("sweep", write_sweep(tmp_path, experiments={"main": RANGES})).refused().err
    idle = write_sweep(tmp_path, experiments={"main": {"search": {"trials": 3}}})
    assert "search" in orch("sweep", idle, "--dry-run").succeeded().out.partition("Left out")[2]
