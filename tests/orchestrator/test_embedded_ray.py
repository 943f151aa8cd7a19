"""`orch sweep` in a process of its own, where it starts Ray itself."""

import inspect
import os
import re
import subprocess
import sys

import pytest

from tasks.errors import InputError
from tests.support.command import orch_process, record_of, statuses
from tests.support.processes import running
from tests.support.study import write_study
from tests.support.synthetic import write_sweep


@pytest.mark.slow
def test_a_sweep_works_beside_a_users_own_tasks_py(tmp_path, stored):
    for name in ("tasks.py", "orchestrator.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')\n")
    done = orch_process("sweep", write_sweep(tmp_path).name, "--ray", cwd=tmp_path)
    assert done.status == 0, done.err
    assert statuses(tmp_path) == ["computed", "computed"]
    assert re.search(r"Dashboard: http://127\.0\.0\.1:\d+ .*ray get-auth-token", done.out)
    assert re.search(r"Cells: 2/2 cells, .*took", done.out) and "\x1b" not in done.out


@pytest.mark.slow
def test_one_core_a_long_tmpdir_and_a_proxy_all_at_once(tmp_path, server):
    tuned = {"whitening": "paper", "strength": {"tune": [0.5, 1]}, "methods": "int_prim"}
    write_study(tmp_path, experiments={"main": {}, "tuned": tuned})
    (long := tmp_path / "scratch/people/some_user_name/slurm_jobdir/1234567/tmp.node0016").mkdir(parents=True)
    proxies = {name: server.url for kind in ("http", "https") for name in (f"{kind}_proxy", f"{kind}_proxy".upper())}
    env = {name: value for name, value in os.environ.items() if name.lower() not in ("no_proxy", "ray_tmpdir")}
    env |= proxies | {"TMPDIR": str(long)}
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    with running("sweep", "sweep.yaml", "--ray", cwd=tmp_path, env=env, prefix=one_core) as sweep:
        assert sweep.status() == 0
    assert "Running on 1 CPU core and" in sweep.output and statuses(tmp_path) == ["computed"] * 2
    assert record_of(tmp_path)["hardware"]["driver"]["cpus"] == 1
    assert list(long.glob("ray/session_2*/logs/raylet.out")) and server.requests == []


def test_a_long_tmpdir_with_no_short_folder_is_refused_in_words(tmp_path, monkeypatch):
    from orchestrator.execution import startup

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("x" * 40)))
    monkeypatch.setattr(startup, "_SHORT_FOLDERS", [str(tmp_path / "absent")])
    with pytest.raises(InputError, match=r"RAY_TMPDIR .* is too long for Ray's sockets"), startup._scratch_folder():
        pass


def test_ray_still_has_the_private_parts_that_keep_it_from_probing_clouds(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib
    from ray._private import node, ray_constants, services
    from ray.dashboard.modules.usage_stats import usage_stats_head

    from orchestrator.execution.ray_internals import no_cloud_probe

    monkeypatch.setattr(services, "start_api_server", lambda: os.environ["HOME"])
    with no_cloud_probe(tmp_path):
        assert services.start_api_server() == str(tmp_path) != os.environ["HOME"]
    assert "ray._private.services.start_api_server(" in inspect.getsource(node)
    assert "ray_bootstrap_config.yaml" in inspect.getsource(usage_lib.get_cluster_config_to_report) + inspect.getsource(
        usage_stats_head
    )
    assert ray_constants.ENABLE_RAY_CLUSTER is False


WITHOUT_DASHBOARD = """
import os

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
from ray._private import services

start = services.start_ray_process

def fail_to_start_the_dashboard(command, kind, **options):
    return start(["false"] if kind == "dashboard" else command, kind, **options)

services.start_ray_process = fail_to_start_the_dashboard
from orchestrator.cli import main
main()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
def test_a_sweep_goes_on_if_the_dashboard_does_not_start(tmp_path):
    command = [sys.executable, "-c", WITHOUT_DASHBOARD, "sweep", write_sweep(tmp_path), "--ray"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "dashboard did not start" in done.stdout and "0 failed" in done.stdout, done.stderr
