"""`orch doctor` on this machine. The tests of nodes and of the lab run it on clusters."""

import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from orchestrator.doctor import Machine, check_agreement
from tasks.hardware.cards import probe_machine
from tests.support.nvidia import install_nvidia_smi
from tests.support.study import write_study
from tests.support.synthetic import make_labels, write_images, write_sweep

probed_once = cache(probe_machine)


@pytest.fixture
def doctor(orch, monkeypatch):
    """Run the command, with one real probe of this machine for all tests, and return its status and its words."""

    def run(*arguments):
        done = orch("doctor", *arguments)
        return done.status, done.out

    monkeypatch.setattr("orchestrator.doctor.probe_machine", probed_once)
    return run


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda != "13.0" or torch.cuda.is_available(), reason="needs CUDA 13, and no real GPU")
def test_an_old_driver_gets_the_line_that_mends_it(orch, tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, driver="550.54.15")
    done = orch("doctor")
    assert done.status == 1 and "PROBLEM  torch cannot use GPU 0" in done.out and "needs 580 or later" in done.out
    assert "-m pip install torch==2.14.1+cu126" in done.out and not (tmp_path / "cache").exists()
    assert "GPU" not in orch("doctor", "--cpu").succeeded().out


def test_weights_are_asked_for_but_not_downloaded(doctor, tmp_path, hub_server, tiny_dinov2, tiny_meru):
    write_images(tmp_path, make_labels())
    hub_server.files |= {file.name: file.read_bytes() for file in tiny_dinov2.iterdir()} | {"w.pth": bytes(5000)}
    models = {
        "open": {"encoder": "meru", "checkpoint": "hf://lab/open/w.pth"},
        "gated": {"encoder": "meru", "checkpoint": "hf://lab/gated/w.pth"},
        "dino": {"encoder": "transformers", "name": "lab/open"},
        "here": tiny_meru,
        "gone": {"encoder": "meru", "checkpoint": "gone.pth"},
        "stored": {"encoder": "precomputed", "path": "gone.npz"},
    }
    status, out = doctor(write_sweep(tmp_path, models=models))
    assert status == 1 and "3 problems" in out and [Path(path).name for path in hub_server.downloads] == ["config.json"]
    for words in ("open: its weights can be downloaded (5.0 kB)", "dino: its weights can be"):
        assert words in out
    assert all(words in out for words in ("is gated", "HF_TOKEN", "gone.pth is missing", "gone.npz: no such file"))
    assert doctor("sweep.yaml", "--only", "model=open,dino")[0] == 0


def test_missing_images_and_a_full_disk_are_problems(doctor, tmp_path, monkeypatch):
    images = write_study(tmp_path)
    status, out = doctor("sweep.yaml")
    assert status == 0 and f"toy: {images} labelled images" in out and f"m0 on toy: {images} images" in out
    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
        status, out = doctor("sweep.yaml")
    assert status == 1 and "PROBLEM  Only 1.0 kB are free" in out
    shutil.rmtree(tmp_path / "images")
    status, out = doctor("sweep.yaml", "--results", "labels.csv")
    assert status == 1 and "images/0.png is missing" in out and "cannot be written. Change --results" in out


def test_what_a_sweep_would_refuse_is_a_problem(doctor, tmp_path):
    write_study(tmp_path)
    status, out = doctor("sweep.yaml", "--set", "prompts.phrases={nolabel: a thing}")
    assert status == 1 and "nolabel" in out


@pytest.mark.slow
def test_only_the_work_that_is_not_cached_is_counted(doctor, orch, tmp_path):
    images = write_study(tmp_path)
    assert f": {images} images" in doctor("sweep.yaml")[1]
    assert orch("sweep", "sweep.yaml", "--only", "weighting=sample").status == 0
    out = doctor("sweep.yaml")[1]
    assert ": 0 images" in out and f": {images} images" not in out
    assert sum(map(int, re.findall(r"(\d+) cells? to compute", out))) == 3
    assert "Every result is cached" in doctor("sweep.yaml", "--only", "weighting=sample")[1]


def test_nodes_must_agree_in_pythons_minor_version_and_in_ray():
    head = Machine("head", {"Python": "3.11", "Ray": "2.61.0", "torch": "2.14.1"}, [])

    def complaints(**changes):
        found = check_agreement([head, Machine("worker", head.versions | changes, [])])
        return [(level, text.split()[0]) for level, text in found if level != "ok"]

    assert complaints() == []
    assert complaints(Python="3.12", Ray="2.61.1") == [("PROBLEM", "Python"), ("PROBLEM", "Ray")]
    assert complaints(torch="2.9.1") == [("warning", "torch")]
