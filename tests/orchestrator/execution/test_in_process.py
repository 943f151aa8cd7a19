"""Small sweeps that run without Ray."""

import signal
from itertools import chain, repeat
from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from tasks.errors import NumericalError
from tasks.fitting.points import Whitening
from tests.support.command import heavy_imports, metrics_of, record_of, statuses
from tests.support.processes import running
from tests.support.synthetic import make_labels, write_images, write_sweep

EXPERIMENTS = {
    "main": {"geometry": ["euclidean", "hyperbolic"], "weighting": "alignment", "whitening": ["none", "paper"]},
    "more": {"methods": ["gls_pair", "fused_pair"], "feasibility": "primitives"},
    "tuned": {"whitening": "paper", "strength": {"tune": [0.5, 1]}, "methods": "gde_pair"},
    "groups": {"task": "robustness"},
    "shape": {"task": "analysis"},
}


@pytest.mark.slow
def test_a_small_sweep_starts_no_ray_and_gives_rays_numbers(orch, tmp_path, stored, shared_ray):
    assert heavy_imports("sweep", write_sweep(tmp_path, experiments=EXPERIMENTS), cwd=tmp_path) == ["torch"]
    here = metrics_of(tmp_path)
    assert set(statuses(tmp_path)) == {"computed"} and orch("report", "--output", "page.html").status == 0
    assert "in this process" not in orch("sweep", "sweep.yaml", "--force").succeeded().out
    assert_frame_equal(here, metrics_of(tmp_path))


def test_a_cell_that_fails_leaves_the_others(orch, tmp_path, stored, monkeypatch):
    np.savez(tmp_path / "mine.npz", images=stored["images"], image_embeddings=np.ones_like(stored["image_embeddings"]))
    sweep = write_sweep(tmp_path, experiments={"main": {"whitening": ["none", "paper"]}})
    done = orch("sweep", sweep, "--set", "datasets.toy.accept_leaks=true")
    assert done.status == 1 and "in this process" in done.out and statuses(tmp_path) == ["computed", "failed"]
    assert "whitening needs" in record_of(tmp_path)["failures"][0]["traceback"]


@pytest.fixture
def sharing(tmp_path, stored, monkeypatch):
    """A sweep of eight cells for one thread. They have two sets of points, one for each geometry."""
    monkeypatch.setattr("orchestrator.execution.local.usable_cores", lambda: 1)
    axes = {"weighting": ["uniform", "sample"], "base_point": ["weighted", "unweighted"]}
    main = {"geometry": ["spherical", "hyperbolic"], "whitening": "paper", "methods": ["gde_pair", "gls_pair"]}
    return write_sweep(tmp_path, experiments={"main": main | axes})


def test_cells_with_the_same_points_whiten_once_and_give_the_numbers_of_each_alone(orch, tmp_path, sharing):
    with patch.object(Whitening, "fit", wraps=Whitening.fit) as fit:
        assert "in this process" in orch("sweep", sharing).succeeded().out and fit.call_count == 2
    shared = metrics_of(tmp_path)
    for cell in record_of(tmp_path)["cells"]:
        assert "1 computed" in orch("sweep", sharing, "--force", "--only", f"cell={cell['cell']}").succeeded().out
    assert_frame_equal(shared, metrics_of(tmp_path))


def test_a_cell_that_fails_leaves_those_with_the_same_points(orch, tmp_path, sharing):
    failing_once = chain([NumericalError("the first fit fails")], repeat(DEFAULT))
    with patch.object(Whitening, "fit", wraps=Whitening.fit, side_effect=failing_once):
        assert orch("sweep", sharing).status == 1
    assert statuses(tmp_path).count("failed") == 1 and set(statuses(tmp_path)) == {"computed", "failed"}


@pytest.mark.parametrize(
    ("main", "options"),
    [
        ({}, ["--ray"]),
        ({}, ["--cell-timeout", "5"]),
        (
            {
                "whitening": "paper",
                "strength": {"tune": [step / 100 for step in range(100)]},
                "shrinkage": [step / 20 for step in range(20)],
            },
            [],
        ),
        ({"whitening": "paper", "strength": [step / 2000 for step in range(2000)]}, []),
    ],
)
def test_everything_else_starts_ray(orch, tmp_path, stored, monkeypatch, main, options):
    def start(session):
        raise KeyboardInterrupt

    monkeypatch.setattr("orchestrator.commands.session.Session.start", start)
    write_sweep(tmp_path, experiments={"main": main})
    assert orch("sweep", "sweep.yaml", *options).status == 130


@pytest.mark.slow
def test_ctrl_c_keeps_what_is_done(tmp_path, stored):
    main = {"whitening": "paper", "strength": [step / 100 for step in range(100)]}
    write_sweep(tmp_path, experiments={"main": main})
    with running("sweep", "sweep.yaml", cwd=tmp_path) as sweep:
        sweep.until(lambda: any(tmp_path.glob("cache/v1/results/*/*.npz")))
        sweep.process.send_signal(signal.SIGINT)
        assert sweep.status() == 130
    assert "in this process" in sweep.output and "Traceback" not in sweep.output
    assert record_of(tmp_path)["status"] == "interrupted" and "pending" in statuses(tmp_path)


ENCODER = """
import os
import torch


class Meddling:
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device, dies):
        print("loading")
        self.dies, torch.linalg.eigh = dies, None

    def encode_images(self, pixels):
        return os._exit(3) if self.dies else pixels.flatten(1)
"""


def test_a_users_encoder_needs_no_ray_and_neither_reaches_nor_ends_other_work(orch, tmp_path):
    (tmp_path / "mine.py").write_text(ENCODER)
    models = {name: {"encoder": "mine:Meddling", "options": {"dies": name == "dying"}} for name in ("dying", "sound")}
    write_images(tmp_path, make_labels())
    done = orch("sweep", write_sweep(tmp_path, models=models, experiments={"main": {"whitening": "paper"}}))
    assert done.status == 1 and "in this process" in done.out and "status 3" in done.err and "loading" in done.err
    assert statuses(tmp_path) == ["failed", "computed"]
