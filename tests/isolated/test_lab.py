"""The shipped cluster file, from `ray up` to `ray down`, over real SSH."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from polars.testing import assert_frame_equal

from tests.support.command import ORCH, ROOT, metrics_of, orch_process, record_of
from tests.support.hosts import host, make_key, passwd_with_home
from tests.support.processes import running, wait_for
from tests.support.study import write_study

HEAD, WORKER = "10.77.0.2", "10.77.0.3"


@pytest.fixture
def lab(tmp_path):
    """The project in `laptop`, with its cluster file filled in; and two hosts that see nothing but their homes."""
    laptop, home = tmp_path / "laptop", tmp_path / "home"
    for name in ("orchestrator", "tasks", "sweeps"):
        shutil.copytree(ROOT / name, laptop / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    (laptop / "results").mkdir()
    for name in ("pyproject.toml", "README.md", "cluster.aws.yaml", "results/published.csv"):
        shutil.copy(ROOT / name, laptop / name)
    text = (ROOT / "cluster.yaml").read_text().replace("YOUR_GPU_HOST", HEAD).replace("YOUR_USER", "root")
    text = text.replace("worker_ips: []", f"worker_ips: [{WORKER}]")
    sizes = "--num-gpus=1 --num-cpus=1 --object-store-memory=200000000"
    (laptop / "cluster.yaml").write_text(text.replace("ray start ", f"ray start {sizes} "))

    (home / ".ssh").mkdir(parents=True)
    make_key(key := home / ".ssh" / "orch")
    (home / "passwd").write_text(passwd_with_home(home))  # ssh ignores $HOME
    subprocess.run(["mount", "--bind", home / "passwd", "/etc/passwd"], check=True)
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "/etc/passwd"], check=True)
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        places = {"head": HEAD, "worker": WORKER}
        boxes = [stack.enter_context(host(n, places[n], tmp_path / n, key=key, hidden=tmp_path)) for n in places]
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield laptop, env | {"HOME": str(home), "TMPDIR": scratch, "RAY_TMPDIR": scratch}, boxes


def test_up_sweep_report_down(lab, tmp_path, orch, request):
    laptop, env, (head, worker) = lab

    def ray(*arguments):
        command = [Path(ORCH).with_name("ray"), *arguments, "-y", "cluster.yaml"]
        subprocess.run(command, cwd=laptop, env=env, stdin=subprocess.DEVNULL, check=True)

    def typed(*arguments):
        done = orch_process(*arguments, cwd=laptop, env=env)
        return done.status, done.out + done.err

    def raylets(box):
        return [p for p in psutil.Process(box.pid).children(recursive=True) if p.is_running() and p.name() == "raylet"]

    # The images and the weights are on the head alone; the sweep and its plug-in on the laptop alone.
    data, datasets = tmp_path / "head/orch/data", {"toy": {"format": "table", "path": "${ORCH_DATA}/labels.csv"}}
    images = write_study(data, models=2, datasets=datasets, cluster="../cluster.yaml")
    (data / "witness.py").rename(laptop / "sweeps/witness.py")
    (laptop / "sweeps/test.yaml").write_text(
        (data / "sweep.yaml").read_text().replace(": gains", ": ${ORCH_DATA}/gains")
    )

    status, output = typed("sweep", "sweeps/test.yaml")
    assert status == 2 and "is not up" in output and "ray up" in output
    ray("up", "--no-config-cache", "--disable-usage-stats")
    status, output = typed("data", "check", "sweeps/test.yaml")
    assert status == 0 and "toy" in output and "train" in output
    wait_for(lambda: raylets(worker))

    with running("sweep", "sweeps/test.yaml", cwd=laptop, env=env) as sweep:
        sweep.until("Loading")
        for tunnel in sweep.descendants():
            tunnel.kill()
        assert sweep.status() == 0
    assert "connection to the cluster is lost" in sweep.output and f"m1/toy: {images}/{images} images" in sweep.output
    record = record_of(laptop)
    addresses = {node["id"]: node["address"] for node in record["hardware"]["nodes"]}
    assert {addresses[node] for entry in record["timings"]["embedding"] for node in entry["requests"]} == {HEAD, WORKER}
    assert any(entry["image_bytes_sent"] for entry in record["timings"]["embedding"])  # the worker cannot see them
    status, output = typed("report")
    assert status == 0 and "test: 12 cells" in output and "finished" in typed("status")[1]

    status, output = typed("doctor", "sweeps/test.yaml")
    assert status == 1 and f"Machine worker ({WORKER})" in output and "Every node has Ray" in output
    assert "2 problems" in output and "Every result is cached" in output  # the GPUs are only numbers
    assert (tmp_path / "worker/orch/setup/head-python").read_text() == "{}.{}\n".format(*sys.version_info)

    # The worker leaves, and the launcher cannot bring it back, as it now has another Ray.
    (packages,) = tmp_path.glob("worker/orch/venv/lib/*/site-packages")
    (packages / "ray-2.0.0.dist-info").mkdir()
    (packages / "ray-2.0.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.0.0\n")
    for raylet in raylets(worker):
        raylet.kill()
    wait_for(lambda: re.search(rf"{WORKER} cannot join: .* Ray 2.0.0", typed("doctor", "--cluster", "cluster.yaml")[1]))

    ray("down")
    assert not raylets(head) and "is not up" in typed("status")[1]

    request.getfixturevalue("monkeypatch").setenv("ORCH_DATA", str(data))
    assert orch("sweep", laptop / "sweeps/test.yaml", "--local").status == 0
    assert_frame_equal(metrics_of(laptop), metrics_of(tmp_path), check_exact=True)
