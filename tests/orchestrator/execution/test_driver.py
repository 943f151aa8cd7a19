"""An `orch sweep` with a Ray of its own, which is stopped, starved, or not alone."""

import os
import random
import signal
import time

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from tests.support.command import embedded_counts, metrics_of, orch_process, record_of, statuses
from tests.support.processes import NO_DASHBOARD, alive, running, wait_for
from tests.support.study import witnessed, write_study
from tests.support.synthetic import write_sweep

# A method that never finishes while the file `$GATE` exists, and so keeps a sweep going until it is stopped.
GATED = """
import os, time

class Gated:
    def fit(self, primitives):
        while os.path.exists(os.environ.get("GATE", "")):
            time.sleep(0.05)
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return points @ self.means[kind].T
"""


def cached_vectors(cache):
    return sum(len(np.load(shard)["keys"]) for shard in cache.glob("v1/embeddings/**/*.npz"))


def cached_results(cache):
    return [path for path in cache.glob("v1/results/*/*") if "." not in path.name]


@pytest.fixture
def clean(orch, tmp_path):
    def run():
        without_delay = ("--set", "models.m0.options.seconds=0")
        orch("sweep", "sweep.yaml", "--cache", "clean", "--results", "clean/results", *without_delay).succeeded()
        return metrics_of(tmp_path / "clean")

    return run


@pytest.mark.slow
def test_a_driver_that_is_stopped_leaves_no_process_and_loses_little(tmp_path, orch, clean):
    experiments = {"main": {"whitening": "paper", "strength": [n / 100 for n in range(100)], "methods": "int_prim"}}
    experiments["last"] = {"methods": "gated:Gated"}
    (notes := tmp_path / "notes").mkdir()
    (notes / "ration").touch()
    (gated := tmp_path / "gated.py").write_text(GATED)
    images = write_study(tmp_path, concepts=7, options={"seconds": 0.08, "notes": str(notes)}, experiments=experiments)
    cache, delays, stopped = tmp_path / "cache", random.Random(0), []

    def stop(number, moment, within, prefix=NO_DASHBOARD):
        with running(
            "sweep", "sweep.yaml", "--ray", cwd=tmp_path, env=os.environ | {"GATE": str(gated)}, prefix=prefix
        ) as sweep:
            sweep.until(moment)
            time.sleep(delays.uniform(0, within))
            sweep.process.send_signal(signal.SIGSTOP)
            stopped.extend(sweep.descendants())
            os.killpg(sweep.process.pid, number) if number == signal.SIGINT else sweep.process.kill()
            sweep.process.send_signal(signal.SIGCONT)
            return sweep.status(), sweep.output

    stop(signal.SIGKILL, "to compute", 4)
    stop(signal.SIGKILL, lambda: cached_vectors(cache), 1, prefix=())
    assert 0 < cached_vectors(cache) < images
    (notes / "ration").unlink()
    status, output = stop(signal.SIGINT, lambda: cached_results(cache), 0.1)
    assert status == 130 and "run again to go on" in output and "Traceback" not in output
    assert record_of(tmp_path)["status"] == "interrupted" and cached_vectors(cache) == images
    before = min(len(cached_results(cache)), 99)
    stop(signal.SIGKILL, lambda: len(cached_results(cache)) > before, 0.1)

    wait_for(lambda: not alive(stopped))
    assert record_of(tmp_path)["status"] == "interrupted"

    done = len(cached_results(cache))
    expected = clean()
    assert orch("sweep", "sweep.yaml").status == 0 and stopped
    assert (statuses(tmp_path).count("cached"), embedded_counts(tmp_path)) == (done, [])
    assert_frame_equal(metrics_of(tmp_path), expected, check_exact=True)


@pytest.mark.slow
def test_two_sweeps_fill_one_cache_at_once(tmp_path, orch):
    (notes := tmp_path / "notes").mkdir()
    (notes / "hold").touch()
    write_study(tmp_path, options={"notes": str(notes)})
    with (
        running("sweep", "sweep.yaml", "--results", "one/results", cwd=tmp_path) as one,
        running("sweep", "sweep.yaml", "--results", "two/results", "--ray", cwd=tmp_path, prefix=NO_DASHBOARD) as two,
    ):
        one.until(lambda: len(witnessed(notes)) == 2)
        (notes / "hold").unlink()
        assert (one.status(), two.status()) == (0, 0)
    assert "0 computed, 6 cached" in orch("sweep", "sweep.yaml").succeeded().out
    assert "6 computed" in orch("sweep", "sweep.yaml", "--cache", "clean", "--results", "clean/results").succeeded().out
    for folder in (".", "one", "two"):
        assert_frame_equal(metrics_of(tmp_path / folder), metrics_of(tmp_path / "clean"), check_exact=True)


@pytest.mark.slow
def test_a_cell_that_rays_memory_monitor_always_kills_is_given_up(tmp_path, stored):
    sweep = write_sweep(tmp_path, experiments={"main": {"methods": "int_prim"}})
    done = orch_process("sweep", sweep, "--ray", cwd=tmp_path, env=os.environ | {"RAY_memory_usage_threshold": "0.01"})
    assert done.status == 1 and "died 3 times" in done.err
    assert "OutOfMemoryError" in record_of(tmp_path)["failures"][0]["traceback"]
