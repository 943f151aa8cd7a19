"""Nothing that a plug-in does reaches another result, and editing one outdates only its own rows."""

import pytest
from polars.testing import assert_frame_equal

from tests.support.command import metrics_of, record_of
from tests.support.synthetic import write_sweep

PLUGINS = """
import os
import random

import numpy as np
import torch


class Plain:
    def fit(self, primitives):
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return points @ self.means[kind].T


class InPlace(Plain):
    def concept_scores(self, points, kind):
        scores = super().concept_scores(points, kind)
        points.zero_()
        return scores


class Patching(Plain):
    def fit(self, primitives):
        super().fit(primitives)
        type(primitives).intrinsic = lambda self, kind: 1 / 0
        torch.linalg.eigh = None


class Raising(Plain):
    def fit(self, primitives):
        print("about to fail")
        raise KeyError("mine")


class Dying(Plain):
    def fit(self, primitives):
        os._exit(7)


class Noisy(Plain):
    def concept_scores(self, points, kind):
        scores = super().concept_scores(points, kind)
        return scores + random.random() * np.random.rand() * torch.randn_like(scores)


class Unseeded(Plain):
    def concept_scores(self, points, kind):
        return super().concept_scores(points, kind) + np.random.default_rng().random()


class Erasing:
    def weights(self, points, pairs):
        points.zero_()
        return torch.ones(len(pairs))
"""
BUILT_IN = ["gls_pair", "linear_probe", "int_prim"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored")]


def values(folder, method, **columns):
    return metrics_of(folder).filter(method=method, **columns).select("world", "metric", "value")


@pytest.mark.usefixtures("shared_ray")
def test_no_plug_in_changes_another_result_on_ray(orch, tmp_path):
    test_no_plug_in_changes_another_result(orch, tmp_path)


def test_no_plug_in_changes_another_result(orch, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    main = {"weighting": "sample", "world": ["open", "closed"]}
    orch(
        "sweep", write_sweep(tmp_path, experiments={"main": main | {"methods": [*BUILT_IN, "mine:Plain"]}})
    ).succeeded()
    clean = {method: values(tmp_path, method) for method in [*BUILT_IN, "mine:Plain"]}
    own = [f"mine:{name}" for name in ("Patching", "InPlace", "Raising", "Dying", "Noisy", "Unseeded", "Plain")]
    experiments = {"main": main | {"methods": [*own, *BUILT_IN]}}
    experiments["weighted"] = main | {"methods": "int_prim", "weighting": "mine:Erasing"}
    noisy = []
    for cache in ("one", "two"):
        assert orch("sweep", write_sweep(tmp_path, experiments=experiments), "--cache", cache).status == 1
        noisy.append(values(tmp_path, "mine:Noisy"))
    assert_frame_equal(*noisy, check_exact=True)
    for method, expected in clean.items():
        assert_frame_equal(values(tmp_path, method, experiment="main"), expected)
    assert_frame_equal(values(tmp_path, "mine:InPlace"), clean["mine:Plain"])
    assert_frame_equal(values(tmp_path, "int_prim", experiment="weighted"), clean["int_prim"])
    failures = {each["label"].split("/")[2]: each for each in record_of(tmp_path)["failures"]}
    assert failures.keys() == {"mine:Raising", "mine:Dying", "mine:Unseeded"}
    assert "KeyError" in failures["mine:Raising"]["error"] and "mine.py" in failures["mine:Raising"]["traceback"]
    assert "status 7" in failures["mine:Dying"]["error"] and "other scores" in failures["mine:Unseeded"]["error"]
    assert "about to fail" in (tmp_path / "results/test/plugins.log").read_text()


def test_a_narrowed_sweep_keeps_the_rows_that_a_new_method_or_an_edit_leaves_true(orch, tmp_path):
    def sweep(*methods):
        table = {"format": "table", "path": "labels.csv"}
        datasets = {"a": table, "b": table | {"max_per_pair": 4}}
        experiments = {"main": {"weighting": "sample", "methods": list(methods)}}
        return write_sweep(tmp_path, datasets=datasets, experiments=experiments)

    def rows_of_b():
        return metrics_of(tmp_path).filter(dataset="b")

    (tmp_path / "mine.py").write_text(PLUGINS)
    orch("sweep", sweep("gls_pair", "mine:Plain")).succeeded()
    before = rows_of_b()
    orch("sweep", sweep("gls_pair", "mine:Plain", "knn"), "--only", "dataset=a").succeeded()
    assert_frame_equal(rows_of_b(), before)
    (tmp_path / "mine.py").write_text(PLUGINS + "# edited\n")
    orch("sweep", "sweep.yaml", "--only", "dataset=a").succeeded()
    assert_frame_equal(rows_of_b(), before.filter(method="gls_pair"))


def test_a_module_of_the_same_name_on_the_callers_path_is_not_run(orch, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGINS)
    (other := tmp_path / "notebooks").mkdir()
    (other / "mine.py").write_text("raise ValueError")
    monkeypatch.syspath_prepend(other)
    orch("sweep", write_sweep(tmp_path, experiments={"main": {"methods": "mine:Plain"}})).succeeded()
    assert len(values(tmp_path, "mine:Plain"))
