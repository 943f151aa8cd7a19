"""Sweeps on several nodes with logical GPUs, which come and go."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

from tests.support.command import embedded_counts, metrics_of, orch_process, record_of, statuses
from tests.support.nodes import running_nodes
from tests.support.processes import running
from tests.support.study import witnessed, write_study
from tests.support.synthetic import write_sweep


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with running_nodes(tmp_path_factory.mktemp("head")) as cluster:
        yield cluster


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    return folder


@pytest.mark.slow
def test_models_wait_for_a_gpu_and_then_take_turns_on_it(nodes, tmp_path, notes):
    write_study(tmp_path, models=5, options={"notes": str(notes)}, experiments={"main": {}})
    arguments = ("sweep", "sweep.yaml", "--address", nodes.address, "--cache", "cache")
    impatient = orch_process(*arguments, "--gpu-wait", 1, cwd=tmp_path, env=nodes.env)
    assert impatient.status == 1 and "has had no GPU for 1 s" in impatient.err and not witnessed(notes)

    with running(*arguments, cwd=tmp_path, env=nodes.env) as sweep:
        sweep.until("Waiting for a GPU node")
        node = nodes.add(gpus=1)
        assert sweep.status() == 0
    nodes.kill(node)
    assert statuses(tmp_path) == ["computed"] * 5 and "m0 runs on a CPU" in sweep.output
    assert [(note["node"], note["gpus"]) for note in witnessed(notes)] == [(node, "0")] * 5


@pytest.mark.slow
def test_a_model_tries_another_machine_before_it_settles_for_a_cpu(nodes, tmp_path):
    write_study(tmp_path, experiments={"main": {}})
    added = [nodes.add(gpus=1), nodes.add(gpus=1)]
    done = orch_process("sweep", "sweep.yaml", "--address", nodes.address, "--cache", "c", cwd=tmp_path, env=nodes.env)
    for node in added:
        nodes.kill(node)
    assert done.status == 0 and "m0 moves to another machine" in done.err and "m0 runs on a CPU" in done.err
    assert statuses(tmp_path) == ["computed"]


@pytest.mark.slow
def test_one_model_takes_every_gpu_and_outlives_an_actor_and_a_node(nodes, orch, tmp_path, notes):
    write_study(tmp_path, concepts=13, options={"notes": str(notes)})
    (notes / "hold").touch()
    first = nodes.add(gpus=2)
    arguments = ("sweep", "sweep.yaml", "--address", nodes.address, "--cache", "faulty")
    with running(*arguments, cwd=tmp_path, env=nodes.env) as sweep:
        sweep.until(lambda: len(witnessed(notes)) == 2)
        second = nodes.add(gpus=2)
        sweep.until(lambda: len(witnessed(notes)) == 4)
        places = {(note["node"], note["gpus"]): note["pid"] for note in witnessed(notes)}
        assert places.keys() == {(node, gpu) for node in (first, second) for gpu in "01"}

        os.kill(places[first, "0"], signal.SIGKILL)
        sweep.until(lambda: len(witnessed(notes)) == 5)
        nodes.kill(second)
        (notes / "hold").unlink()
        assert sweep.status() == 0
    nodes.kill(first)
    assert {first, second} <= {node["id"] for node in record_of(tmp_path)["hardware"]["nodes"]}
    assert embedded_counts(tmp_path, "image_bytes_sent") == [0]  # every node reads the images from the shared disk
    faulty = metrics_of(tmp_path)
    assert "6 computed" in orch("sweep", "sweep.yaml").succeeded().out
    assert_frame_equal(faulty, metrics_of(tmp_path), check_exact=True)


@pytest.mark.slow
def test_a_job_outlives_its_terminal_and_can_be_cancelled(nodes, tmp_path, notes):
    write_study(tmp_path, options={"notes": str(notes)})
    (notes / "hold").touch()
    env = nodes.env | {"ORCH_CACHE": str(tmp_path / "cache"), "http_proxy": "http://127.0.0.1:9", "no_proxy": ""}

    def orch(*arguments):
        return orch_process(*arguments, cwd=tmp_path, env=env)

    arguments = ("sweep", "sweep.yaml", "--address", nodes.dashboard, "--cpu")
    with running(*arguments, cwd=tmp_path, env=env) as sweep:
        sweep.until(lambda: witnessed(notes))
        sweep.process.send_signal(signal.SIGINT)
        assert sweep.status() == 130 and "orch attach orch-sweep-test-" in sweep.output
    assert re.search(r"orch-sweep-test-\S+ +running.*m0/toy: \d+/\d+ images", orch("status").succeeded().out, re.DOTALL)
    mistyped = orch("cancel", re.search(r"orch-sweep-test-\S+", sweep.output)[0] + "x")
    assert mistyped.status == 2 and "Did you mean" in mistyped.err
    assert "Cancelled orch-sweep-test-" in orch("cancel", "test").succeeded().out
    assert orch("attach").status == 130 and record_of(tmp_path)["status"] == "interrupted"

    for words in ("Submitted", "The same command is running"):
        with running(*arguments, cwd=tmp_path, env=env) as sweep:
            sweep.until(words)
    (notes / "hold").unlink()
    output = orch("attach").succeeded().out
    assert "6 computed" in output and "orch report results/test" in output
    assert statuses(tmp_path) == ["computed"] * 6


@pytest.mark.slow
def test_the_doctor_examines_every_node(nodes, tmp_path, stored):
    node = nodes.add(gpus=1)
    done = orch_process("doctor", write_sweep(tmp_path), "--address", nodes.dashboard, cwd=tmp_path, env=nodes.env)
    nodes.kill(node)
    assert done.status == 1 and done.out.count("Machine ") == 2 and "1 problem, 0 warnings" in done.out
    for words in ("Ray counts 1 GPU here, and torch finds 0", "Every node has Python 3.", "cells to compute"):
        assert words in done.out


@pytest.mark.slow
def test_another_token_is_refused_in_words(nodes, tmp_path):
    done = orch_process("status", "--address", nodes.dashboard, cwd=tmp_path, env=nodes.env | {"RAY_AUTH_TOKEN": "no"})
    assert done.status == 2 and "RAY_AUTH_TOKEN" in done.err


@pytest.mark.slow
def test_a_dashboard_without_its_scheme_is_refused_in_words(nodes, tmp_path, stored):
    address = nodes.dashboard.removeprefix("http://")
    done = orch_process("sweep", write_sweep(tmp_path), "--address", address, cwd=tmp_path, env=nodes.env)
    assert done.status == 2 and f"write {nodes.dashboard}" in done.err


@pytest.mark.slow
def test_trials_ask_for_less_when_the_largest_node_dies(nodes, tmp_path, stored):
    large = nodes.add(gpus=0, cpus=8)
    sweep = write_sweep(tmp_path, experiments={"main": {"whitening": "paper", "strength": {"tune": [0.5, 1]}}})
    with running("sweep", sweep, "--address", nodes.address, "--cache", "cache", cwd=tmp_path, env=nodes.env) as sweep:
        sweep.until("Running on")
        nodes.kill(large)
        assert sweep.status() == 0


DEMANDS = """
import sys, ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray._raylet import GcsClient

state = get_cluster_resource_state(GcsClient(address=sys.argv[1]))
print(sum(request.count for request in state.pending_resource_requests))
"""
HELD = """
import os, time
from pathlib import Path


class Held:
    def weights(self, points, pairs):
        Path(NOTES, f"{os.getpid()}.json").write_text("{}")
        while Path(NOTES, "hold").exists():
            time.sleep(0.05)
        return points.new_ones(len(points))
"""


@pytest.mark.slow
def test_waiting_cells_ask_the_autoscaler_for_nothing_and_use_a_node_that_joins(nodes, tmp_path, notes, stored):
    def demands():
        command = [sys.executable, "-c", DEMANDS, nodes.address]
        return int(subprocess.run(command, env=nodes.env, capture_output=True, text=True, check=True).stdout)

    (notes / "hold").touch()
    (tmp_path / "held.py").write_text(f"NOTES = {str(notes)!r}\n{HELD}")
    main = {"weighting": "held:Held", "whitening": "paper", "strength": [step / 10 for step in range(10)]}
    write_sweep(tmp_path, experiments={"main": main})
    with running("sweep", "sweep.yaml", "--address", nodes.address, cwd=tmp_path, env=nodes.env) as sweep:
        sweep.until(lambda: len(list(notes.glob("*.json"))) == 2)
        assert [demands() for _ in range(3)] == [0, 0, 0]
        node = nodes.add(gpus=0, cpus=1)
        sweep.until(lambda: len(list(notes.glob("*.json"))) == 3)
        assert [demands() for _ in range(3)] == [0, 0, 0]
        (notes / "hold").unlink()
        assert sweep.status() == 0
    nodes.kill(node)
    (tmp_path / "images").mkdir()
    write_study(tmp_path / "images", experiments={"main": {}})
    with running("sweep", "sweep.yaml", "--address", nodes.address, cwd=tmp_path / "images", env=nodes.env) as sweep:
        sweep.until(lambda: demands() == 1)  # an encoder does ask for a GPU


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_dashboards_own_limit(nodes, monkeypatch):
    from orchestrator.cluster.link import Link

    class SlowDisk(io.BytesIO):
        """Takes 36 s over the first chunks, so that the rest is still on the head when 30 s have passed."""

        def writelines(self, chunks):
            for number, chunk in enumerate(chunks):
                time.sleep(3 if number < 12 else 0)
                self.write(chunk)

    monkeypatch.setenv("RAY_AUTH_TOKEN", nodes.env["RAY_AUTH_TOKEN"])
    link, content = Link(nodes.dashboard), os.urandom(1 << 20) * 200
    Path(nodes.env["RAY_TMPDIR"], "ray/session_latest/logs/large.zip").write_bytes(content)
    (head,) = (node for node in link._ask("/api/v0/nodes").json()["data"]["result"]["result"] if node["is_head_node"])
    link.download({"driver_node_id": head["node_id"]}, "large.zip", arrived := SlowDisk())
    assert len(arrived.getvalue()) == len(content) and hash(arrived.getvalue()) == hash(content)
