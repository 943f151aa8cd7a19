"""`orch init`, `orch cache`, and a rerun that reads no image."""

import os
import re
import sys

import pytest
import yaml

from orchestrator import __version__
from tests.support.command import embedded_counts, statuses
from tests.support.study import write_study


def test_init_writes_files_that_work_and_overwrites_none(orch, tmp_path):
    from ray.autoscaler._private.util import prepare_config, validate_config

    assert orch("--version").succeeded().out == f"orch {__version__}\n" and orch("init", "solo").status == 0
    assert not list(tmp_path.glob("solo/cluster*")) and "cluster" not in yaml.safe_load(
        (tmp_path / "solo/sweeps/paper.yaml").read_text()
    )
    assert orch("init", "--cluster").status == 0
    for name in ("demo", "paper", "paper-tuned", "baselines"):
        assert orch("sweep", f"sweeps/{name}.yaml", "--dry-run").status == 0
    for name in ("cluster.yaml", "cluster.aws.yaml"):
        validate_config(prepare_config(config := yaml.safe_load(text := (tmp_path / name).read_text())))
        assert "orch/src" not in text and all(map(os.path.exists, config["file_mounts"].values()))
    assert "ray[default,tune]" in (tmp_path / "cluster-requirements.txt").read_text()
    (tmp_path / "cluster.yaml").write_text("mine")
    assert (
        "Kept cluster.yaml" in orch("init", "--cluster").succeeded().out
        and (tmp_path / "cluster.yaml").read_text() == "mine"
    )


@pytest.mark.slow
def test_a_cached_rerun_opens_no_image_and_pruning_spares_what_it_used(orch, tmp_path):
    write_study(tmp_path, experiments={"main": {"weighting": ["uniform", "sample"]}})
    orch("sweep", "sweep.yaml", "--set", "experiments.main.weighting=uniform").succeeded()
    orch("sweep", "sweep.yaml").succeeded()
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (0, 0))
    opened, folder = [], str(tmp_path / "images")
    sys.addaudithook(lambda event, about: event == "open" and str(about[0]).startswith(folder) and opened.append(about))
    assert (
        "1 cached"
        in orch("sweep", "sweep.yaml", "--set", "experiments.main.weighting=uniform", "--results", "other")
        .succeeded()
        .out
    )
    assert not opened and (tmp_path / "images/0.png").read_bytes() and opened

    assert re.search(r"\n    \w{8} .* kB  used 2.*witness:Witness", orch("cache").succeeded().out)
    assert "Would delete" in orch("cache", "prune", "all", "--dry-run").succeeded().out
    assert "Did you mean 'results'" in orch("cache", "prune", "result").refused().err
    assert orch("cache", "prune").status == 0 and orch("sweep", "sweep.yaml").status == 0
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["cached", "computed"], [])
    (tmp_path / "cache/notes.txt").write_text("mine")
    assert orch("cache", "prune", "all").status == 0 and "cache: 0 bytes" in orch("cache").succeeded().out
    assert (tmp_path / "cache/notes.txt").exists()
