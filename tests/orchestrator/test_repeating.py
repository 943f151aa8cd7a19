"""A run's folder holds what made it, so that someone else can repeat it, or fit its best result."""

import json
import shutil

import pytest
import safetensors
from polars.testing import assert_frame_equal

from orchestrator import load_run, run_sweep
from tests.support.command import metrics_of, record_of
from tests.support.study import write_study
from tests.support.synthetic import write_sweep

METHOD = """
from pathlib import Path

from helper import SIGN

Path(MARK).touch()


class Mine:
    def __init__(self, power):
        self.power = power

    def fit(self, primitives):
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return SIGN * -(points[:, None] - self.means[kind]).abs().pow(self.power).sum(dim=2)
"""


@pytest.mark.slow
def test_a_run_is_repeated_elsewhere_and_its_code_runs_only_when_asked(orch, tmp_path, monkeypatch):
    (author := tmp_path / "author").mkdir()
    (author / "mine.py").write_text(METHOD.replace("MARK", repr(str(mark := tmp_path / "imported"))))
    (author / "helper.py").write_text("SIGN = 1\n")
    methods = {"mine": {"plugin": "mine:Mine", "options": {"power": 2}}}
    write_study(author, methods=methods, experiments={"main": {"methods": ["mine", "gde_pair"]}})
    (sweep := author / "sweep.yaml").write_text(written := f"# My study\n{sweep.read_text()}")
    orch("sweep", sweep, "--set", "methods.mine.options.power=1").succeeded()
    expected = metrics_of(tmp_path)

    colleague = shutil.copytree(author, tmp_path / "colleague", ignore=shutil.ignore_patterns("*.py", "*.yaml"))
    shutil.move(tmp_path / "results/test", colleague / "theirs")
    shutil.rmtree(author)
    mark.unlink()
    monkeypatch.chdir(colleague)
    assert (colleague / "theirs/source/sweep.yaml").read_text() == written
    orch("report", "theirs").succeeded()
    for command in (["sweep"], ["sweep", "--dry-run"], ["fit"]):
        assert "--plugins theirs/source" in orch(*command, "theirs").refused().err
    assert not mark.exists()
    assert "0 cached" in orch("sweep", "theirs", "--plugins", "theirs/source", "--cache", "new").succeeded().out
    assert_frame_equal(metrics_of(colleague), expected, check_exact=True)
    assert record_of(colleague)["source"]["overrides"] == ["methods.mine.options.power=1"]


def test_a_narrowed_run_of_a_dict_is_repeated_as_far_as_it_went(orch, tmp_path, stored):
    sweep = {
        "models": {"m": {"encoder": "precomputed", "path": "mine.npz"}},
        "datasets": {name: {"format": "table", "path": path} for name, path in (("a", "labels.csv"), ("b", "no.csv"))},
    }
    expected = run_sweep(sweep, only={"dataset": "a"}, overrides=["experiments.main.methods=int_prim"])
    orch("sweep", "results/sweep", "--results", "again/results", "--cache", "new").succeeded()
    assert_frame_equal(metrics_of(tmp_path / "again", "sweep"), expected)


@pytest.mark.slow
def test_an_edit_of_the_runs_own_copy_is_not_lost(orch, tmp_path, stored):
    orch("sweep", write_sweep(tmp_path)).succeeded()
    (tmp_path / "results/test/source/sweep.yaml").write_text("# mine\n")
    orch("sweep", "sweep.yaml").succeeded()
    assert [path.read_text() for path in tmp_path.glob("results/test/earlier/*/source/sweep.yaml")] == ["# mine\n"]


def test_fitting_a_run_takes_the_result_that_is_best_on_val_and_not_on_test(orch, tmp_path, stored):
    strengths = [0.0, 0.5, 3.0]
    main = {"whitening": "paper", "methods": ["gde_pair", "int_prim"], "world": ["open", "closed"]}
    orch("sweep", write_sweep(tmp_path, experiments={"main": main | {"strength": {"tune": strengths}}})).succeeded()
    trials = load_run().table("trials").filter(world="open")
    best = trials.row(trials["value"].arg_max(), named=True)
    orch("sweep", write_sweep(tmp_path, experiments={"main": main | {"strength": strengths}})).succeeded()
    assert "--only world=open or closed" in orch("fit", "results/test").refused().err
    said = orch("fit", "results/test", "--only", "world=open").succeeded().out
    with safetensors.safe_open("model.safetensors", "np") as file:
        about = json.loads(file.metadata()["orch.fitted"])
    assert (about["method"], about["settings"]["strength"]) == (best["method"], best["strength"])
    assert f"{best['value']:.2f}" in said


@pytest.mark.parametrize("only", ["weighting=sample", "method=int_prim", "world=closed"])
def test_a_run_that_was_narrowed_by_any_key_is_repeated_as_far_as_it_went(orch, tmp_path, stored, only):
    main = {"weighting": ["uniform", "sample"], "methods": ["zs_prim", "int_prim"], "world": ["open", "closed"]}
    orch("sweep", write_sweep(tmp_path, experiments={"main": main}), "--only", only).succeeded()
    orch("sweep", "results/test", "--results", "again/results").succeeded()
    assert_frame_equal(metrics_of(tmp_path / "again"), metrics_of(tmp_path))
