"""Cells that die or hang, and caches that are damaged or shared."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from unittest import mock

import numpy as np
import psutil
import pytest
from polars.testing import assert_frame_equal

from tests.support.command import embedded_counts, metrics_of, record_of, statuses
from tests.support.processes import wait_for
from tests.support.study import EXPERIMENTS, witnessed, write_study
from tests.support.synthetic import write_sweep


@pytest.fixture
def sabotage(monkeypatch, shared_ray):
    """Have workers call a function of a cell's settings as they begin to fit it."""
    import ray

    from orchestrator.execution import ray_backend, workers
    from tasks import isolation

    def install(act):
        def run_cell(*arguments):
            from tasks.model import vector_scoring

            def acting(settings, *others, real=vector_scoring.evaluate_cell, **options):
                act(settings)
                return real(settings, *others, **options)

            with (
                mock.patch.object(vector_scoring, "evaluate_cell", acting),
                mock.patch.object(isolation, "GRACE_SECONDS", 1),
            ):
                return workers.run_cell(*arguments)

        monkeypatch.setattr(ray_backend, "_run_cell", ray.remote(max_retries=0)(run_cell))

    return install


@pytest.fixture
def clean(orch, tmp_path, stored):
    orch(
        "sweep", write_sweep(tmp_path, experiments=EXPERIMENTS), "--cache", "clean", "--results", "clean/results"
    ).succeeded()
    return metrics_of(tmp_path / "clean")


def test_a_cell_whose_worker_is_killed_is_run_again(orch, tmp_path, clean, sabotage):
    def die_once(settings, mark=tmp_path / "died"):
        if (settings["geometry"], settings["weighting"]) == ("spherical", "sample") and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    sabotage(die_once)
    assert orch("sweep", "sweep.yaml").status == 0 and (tmp_path / "died").exists()
    assert_frame_equal(metrics_of(tmp_path), clean, check_exact=True)


@pytest.mark.slow
def test_a_cell_that_raises_is_tried_once_and_fails_alone(orch, tmp_path, stored, sabotage):
    grid = {"weighting": ["uniform", "alignment", "sample"], "whitening": ["none", "paper"], "world": "closed"}
    sweep = write_sweep(tmp_path, experiments={"main": EXPERIMENTS["main"] | grid})
    orch("sweep", sweep, "--cache", "clean").succeeded()
    clean = metrics_of(tmp_path)

    def misbehave(settings):
        if (settings["geometry"], settings["weighting"], settings["whitening"]) == ("euclidean", "uniform", "none"):
            (tmp_path / "tried").touch(exist_ok=False)  # a second attempt would end in another error
            raise ValueError("this cell is broken")

    sabotage(misbehave)
    done = orch("sweep", sweep)
    assert done.status == 1 and "ValueError: this cell is broken" in done.err
    assert statuses(tmp_path).count("failed") == 1
    found = metrics_of(tmp_path)
    assert_frame_equal(found, clean.filter(clean["cell"].is_in(found["cell"].implode())), check_exact=True)


@pytest.mark.slow
def test_cells_that_always_hang_or_exhaust_memory_fail_alone(orch, tmp_path, clean, sabotage):
    def misbehave(settings):
        match settings["geometry"], settings["weighting"]:
            case "euclidean", "sample":
                time.sleep(600)
            case "spherical", "sample":
                np.empty(1 << 58)
            case "hyperbolic", "sample":  # deaf to signals, like a stuck library, until its process is ended
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                time.sleep(600)

    sabotage(misbehave)
    assert orch("sweep", "sweep.yaml", "--cell-timeout", 3).status == 1
    errors = {failure["label"].split("/")[2]: failure["error"] for failure in record_of(tmp_path)["failures"]}
    assert "over 3 s" in errors["euclidean"] and "MemoryError" in errors["spherical"]
    assert "died 3 times" in errors["hyperbolic"]
    assert_frame_equal(metrics_of(tmp_path), clean.filter(~clean["weighting"].eq_missing("sample")))


@pytest.mark.slow
def test_an_encoder_that_hangs_is_ended_at_its_limit(orch, shared_ray, tmp_path, monkeypatch):
    @asynccontextmanager
    async def timeout(seconds, real=asyncio.timeout):
        """Let the user's limit run out once the encoder hangs, however long it took to get there."""

        async def run_out():
            while seconds != 200 or not witnessed(notes):
                await asyncio.sleep(0.05)
            limit.reschedule(0)

        async with real(seconds) as limit:
            waiting = asyncio.create_task(run_out())
            try:
                yield limit
            finally:
                waiting.cancel()

    monkeypatch.setattr(asyncio, "timeout", timeout)
    (notes := tmp_path / "notes").mkdir()
    (notes / "hold").touch()
    images = write_study(tmp_path, concepts=7, options={"notes": str(notes)}, experiments={"main": {}})
    done = orch("sweep", "sweep.yaml", "--encoder-timeout", 200)
    assert done.status == 1 and "gave no answer for 200 s" in done.err and "--encoder-timeout" in done.err
    wait_for(lambda: not psutil.pid_exists(witnessed(notes)[0]["pid"]))
    (notes / "hold").unlink()
    assert orch("sweep", "sweep.yaml").status == 0 and embedded_counts(tmp_path)[0] <= images


def test_a_forced_rerun_that_fails_keeps_the_earlier_results(orch, tmp_path, clean, sabotage):
    sabotage(lambda settings: 1 / 0)
    assert orch("sweep", "sweep.yaml", "--force", "--results", "clean/results").status == 1
    assert set(statuses(tmp_path / "clean")) == {"failed"}
    assert_frame_equal(metrics_of(tmp_path / "clean"), clean)


@pytest.mark.slow
def test_damaged_cache_files_are_computed_again(orch, tmp_path):
    images = write_study(tmp_path)
    orch("sweep", "sweep.yaml").succeeded()
    clean, random = metrics_of(tmp_path), np.random.default_rng(0)

    def flip(content):
        place = len(content) // 2 + random.integers(len(content) // 4)
        return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]

    for damage in (flip, lambda content: content[: len(content) // 2]):
        for path in filter(os.path.isfile, (tmp_path / "cache").rglob("*")):
            path.write_bytes(damage(path.read_bytes()))
        assert orch("sweep", "sweep.yaml").status == 0
        assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["computed"] * 6, [images])
        assert_frame_equal(metrics_of(tmp_path), clean, check_exact=True)
