"""Sweeps through real Ray workers that are given a pretend GPU, or a card that torch cannot use."""

import json
import os
import subprocess
import sys

import pytest
import torch
from polars.testing import assert_frame_equal

from tests.support.command import ROOT, metrics_of, record_of
from tests.support.nvidia import install_nvidia_smi
from tests.support.study import write_study
from tests.support.synthetic import make_labels, write_images, write_sweep

DRIVER = """
from orchestrator.cli import main
from orchestrator.execution.startup import embedded_ray

hook = {"worker_process_setup_hook": "tests.support.pretend_gpu.set_up_worker"}
with embedded_ray(num_gpus=1, include_dashboard=False, runtime_env=hook):
    from orchestrator.execution import resources

    resources._GPU_WORTHY_SCORES = 1
    main()
"""
PROCESS_NOTER = """
import os

class Noter:
    def fit(self, primitives):
        with open(os.environ["PROCESSES"], "a") as file:
            print(os.getpid(), primitives.points.device.type, file=file)
        print("fitting")
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return points @ self.means[kind].T
"""


def sweep_with_gpu(folder, **settings):
    env = os.environ | {"PYTHONPATH": str(ROOT), "PRETEND_GPU": json.dumps(settings)}
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, "sweep", "sweep.yaml"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def on_cpu(orch, tmp_path):
    def run():
        assert orch("sweep", "sweep.yaml", "--cache", "cpu", "--results", "cpu/results").status == 0
        return metrics_of(tmp_path / "cpu")

    return run


@pytest.mark.slow
def test_a_sweep_on_a_gpu_gives_the_cpus_numbers_and_each_cell_a_process_of_its_own(
    tmp_path, monkeypatch, on_cpu, tiny_talk2dino
):
    write_images(tmp_path, make_labels(attrs=4, objs=4), ".jpg")
    (tmp_path / "noter.py").write_text(PROCESS_NOTER)
    monkeypatch.setenv("PROCESSES", str(tmp_path / "processes"))
    main = {"weighting": "alignment", "geometry": ["euclidean", "spherical", "hyperbolic"]}
    models = {"m": tiny_talk2dino | {"precision": "float32"}}
    methods = ["zs_pair", "gde_pair", "noter:Noter"]
    write_sweep(tmp_path, models=models, experiments={"main": main | {"methods": methods}})
    done = sweep_with_gpu(tmp_path)
    assert "1 GPU" in done.stdout and not record_of(tmp_path)["warnings"]
    processes, devices = zip(*map(str.split, (tmp_path / "processes").read_text().splitlines()), strict=True)
    assert len(set(processes)) == 3 and set(devices) == {"cuda"}
    assert "fitting" in (tmp_path / "results/test/plugins.log").read_text()

    (tmp_path / "noter.py").write_text(PROCESS_NOTER.replace('os.environ["PROCESSES"]', "os.devnull"))
    assert_frame_equal(metrics_of(tmp_path), on_cpu(), abs_tol=1e-3)


@pytest.mark.slow
def test_cells_and_trials_that_do_not_fit_the_gpu_run_on_the_cpu_and_say_so(tmp_path, stored, on_cpu, orch):
    tuned = {"whitening": "paper", "strength": {"tune": [0.5, 1]}, "methods": "gde_pair"}
    write_sweep(tmp_path, experiments={"main": {"methods": "gde_pair"}, "tuned": tuned})
    assert (
        sweep_with_gpu(tmp_path, memory=100).stderr.count("ran out of GPU memory, so it was computed on the CPU") == 1
    )
    assert {"trial", "mine/toy/euclidean/uniform"} <= {line.split()[0] for line in record_of(tmp_path)["warnings"]}
    assert "ran out of GPU memory" in " ".join(orch("report").succeeded().out.split())
    assert_frame_equal(metrics_of(tmp_path), on_cpu())


needs_cuda_13 = pytest.mark.skipif(
    torch.version.cuda != "13.0" or torch.cuda.is_available(), reason="needs torch for CUDA 13, and no real GPU"
)


@needs_cuda_13
@pytest.mark.slow
def test_an_old_card_is_named_with_its_remedy_and_the_sweep_goes_on(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, cards=[("Tesla V100", "7.0")])
    write_study(tmp_path, experiments={"main": {}})
    said = sweep_with_gpu(tmp_path, capability=(7, 0)).stderr
    assert said.count("GPU NOT USED: m0 runs on a CPU") == 2 and "compute capability 7.0" in said and "cu126" in said
    assert "CUDA error" not in said and "cu126" in record_of(tmp_path)["warnings"][0]


@needs_cuda_13
@pytest.mark.usefixtures("shared_ray", "stored")
def test_a_card_that_ray_does_not_see_is_named_too(orch, tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, driver="535.183.01")
    done = orch("sweep", write_sweep(tmp_path))
    assert done.status == 0 and all(words in done.err for words in ("GPU NOT USED", "driver 535.183.01", "cu126"))
    done = orch("sweep", "sweep.yaml", "--cpu", "--force")
    assert (done.status, done.err) == (0, "")
