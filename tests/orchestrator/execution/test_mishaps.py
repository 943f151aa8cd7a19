"""What happens around a sweep while it runs: to its output, its folders, and its Ray."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from orchestrator.runs.files import read_run
from orchestrator.runs.work_tracker import WorkTracker
from tests.support.command import ORCH, orch_process, record_of, statuses
from tests.support.processes import NO_DASHBOARD, alive, running, wait_for
from tests.support.study import witnessed, write_study
from tests.support.synthetic import write_sweep

CTRL_C_WHILE_SAVING = """
import os, signal, sys
from orchestrator.cli import main
from orchestrator.runs.work_tracker import WorkTracker

close = WorkTracker.close
WorkTracker.close = lambda *arguments: (os.killpg(0, signal.SIGINT), close(*arguments))
del sys.argv[0]
main()
"""


@pytest.fixture
def notes(tmp_path):
    """The folder of a sweep whose encoder waits in its second batch."""
    (folder := tmp_path / "notes").mkdir()
    (folder / "hold").touch()
    write_study(tmp_path, options={"notes": str(folder)}, experiments={"main": {}})
    return folder


@pytest.mark.slow
def test_a_sweep_outlives_the_reader_of_its_output(tmp_path, stored):
    command = ["bash", "-c", 'set -o pipefail; "$0" sweep "$1" 2>&1 | head -1', ORCH, write_sweep(tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout.count("\n") == 1 and set(statuses(tmp_path)) == {"computed"}


@pytest.mark.slow
def test_a_sweep_outlives_its_terminal(tmp_path, notes):
    master, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(
        ["setsid", "--ctty", ORCH, "sweep", "sweep.yaml", "--keep-alive"], cwd=tmp_path, **streams
    ) as sweep:
        os.close(terminal)
        while not witnessed(notes):
            os.read(master, 1 << 16)
        os.close(master)
        os.killpg(sweep.pid, signal.SIGHUP)  # as the shell does to its jobs
        (notes / "hold").unlink()
        assert sweep.wait(120) == 0 and statuses(tmp_path) == ["computed"]


@pytest.mark.slow
def test_a_second_ctrl_c_still_saves(tmp_path, notes):
    with running("sweep", "sweep.yaml", cwd=tmp_path, prefix=(sys.executable, "-c", CTRL_C_WHILE_SAVING)) as sweep:
        sweep.until(lambda: witnessed(notes))
        os.killpg(sweep.process.pid, signal.SIGINT)
        assert sweep.status() == 130
    assert "Traceback" not in sweep.output and "Stopping" in sweep.output and "Interrupted." in sweep.output
    assert record_of(tmp_path)["status"] == "interrupted"


def test_a_ray_that_cannot_start_is_one_line(tmp_path, stored):
    done = orch_process(
        "sweep", write_sweep(tmp_path), "--ray", cwd=tmp_path, env=os.environ | {"RAY_TMPDIR": "/dev/null/x"}
    )
    assert done.status == 1 and done.err.startswith("error: Ray did not start") and done.err.count("\n") == 1
    assert record_of(tmp_path)["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("server", ["gcs_server", "raylet"])
def test_a_ray_that_dies_is_named_and_the_run_is_not_left_running(tmp_path, notes, server):
    with running(
        "sweep", "sweep.yaml", "--ray", cwd=tmp_path, prefix=NO_DASHBOARD if server == "raylet" else ()
    ) as sweep:
        sweep.until(lambda: witnessed(notes))
        started = sweep.descendants()
        next(process for process in started if process.name() == server).kill()
        assert sweep.status() == 1
        wait_for(lambda: not alive(started))
    assert f"Ray died: its {server} ended" in sweep.output and "Traceback" not in sweep.output
    assert record_of(tmp_path)["status"] in ("failed", "interrupted")


def delete_after_the_first_cell(monkeypatch, folder):
    def finish_and_delete(tracker, *arguments):
        finish(tracker, *arguments)
        if tracker.ended == 1:
            shutil.rmtree(folder)

    finish = WorkTracker.finish
    monkeypatch.setattr(WorkTracker, "finish", finish_and_delete)


@pytest.mark.slow
def test_results_that_are_deleted_during_the_run_come_back_whole(orch, tmp_path, monkeypatch):
    write_study(tmp_path)
    delete_after_the_first_cell(monkeypatch, tmp_path / "results")
    assert not orch("sweep", "sweep.yaml").succeeded().err
    run = read_run(tmp_path / "results/test")
    assert run.test_images("m0", "toy") and statuses(tmp_path) == ["computed"] * 6
    assert all(run.outcome(file, "predicted") is not None for file in run.table("outcomes")["file"])


def test_a_cache_that_is_deleted_during_the_run_is_named(orch, tmp_path, monkeypatch):
    from orchestrator.sources.encoded import EncodedSource

    def delete_and_read(source, *arguments, **options):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return read(source, *arguments, **options)

    write_study(tmp_path)
    read = EncodedSource.embeddings
    monkeypatch.setattr(EncodedSource, "embeddings", delete_and_read)
    done = orch("sweep", "sweep.yaml")
    assert done.status == 1 and "deleted or damaged during the run" in done.err and done.err.count("\n") == 1
