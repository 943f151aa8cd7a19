"""The manual's notebook in a real kernel, and sweeps under a running event loop."""

import asyncio
import signal
import sys
import threading
import traceback

import nbformat
import pytest
from nbclient import NotebookClient

from orchestrator import load_run, run_sweep
from orchestrator.termination import run_cancellable
from tests.support.command import ROOT
from tests.support.processes import wait_for
from tests.support.synthetic import write_sweep


@pytest.mark.slow
@pytest.mark.download
def test_the_notebook_runs_a_sweep_and_plots(tmp_path):
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert "0 failed" in str(outputs) and "Traceback" not in str(outputs)
    assert load_run(results=tmp_path / "results").record["status"] == "finished"


def test_a_sweep_runs_under_an_event_loop_and_its_run_prints_briefly(tmp_path, stored, shared_ray, capsys):
    async def in_a_cell():
        return run_sweep(write_sweep(tmp_path), results=tmp_path)

    assert len(asyncio.run(in_a_cell())) and "2/2 cells" in capsys.readouterr().out
    first, *others = repr(load_run("test", results=tmp_path)).splitlines()
    assert "finished, 2 cells" in first and len(others) == 4 and "  models: mine" in others


def test_interrupting_a_kernel_cancels_the_work_and_waits_for_it():
    ended = []

    def is_caller_waiting():
        frame = sys._current_frames()[threading.main_thread().ident]
        return [each.name for each in traceback.extract_stack(frame)[-4:-2]] == ["run_cancellable", "wait"]

    async def work():
        try:
            wait_for(is_caller_waiting)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(600)
        finally:
            ended.append(True)

    async def in_a_cell():
        with pytest.raises(KeyboardInterrupt):
            run_cancellable(work())

    (loop := asyncio.new_event_loop()).run_until_complete(in_a_cell())
    loop.close()
    assert ended
