"""`orch sweep` in a process of its own, where it starts Ray itself."""

import inspect
import os
import re

from tests.support.command import orch_process, statuses
from tests.support.synthetic import write_sweep


def test_a_sweep_works_beside_a_users_own_tasks_py(tmp_path, stored):
    for name in ("tasks.py", "orchestrator.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')\n")
    done = orch_process("sweep", write_sweep(tmp_path).name, cwd=tmp_path)
    assert done.status == 0, done.err
    assert statuses(tmp_path) == ["computed", "computed"]
    assert re.search(r"Dashboard: http://127\.0\.0\.1:\d+ .*ray get-auth-token", done.out)
    assert re.search(r"Cells: 2/2 cells, .*took", done.out) and "\x1b" not in done.out


def test_ray_still_has_the_private_parts_that_keep_it_from_probing_clouds(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib
    from ray._private import node, ray_constants, services
    from ray.dashboard.modules.usage_stats import usage_stats_head

    from orchestrator.execution.startup import _no_cloud_probe

    monkeypatch.setattr(services, "start_api_server", lambda: os.environ["HOME"])
    with _no_cloud_probe(tmp_path):
        assert services.start_api_server() == str(tmp_path) != os.environ["HOME"]
    assert "ray._private.services.start_api_server(" in inspect.getsource(node)
    assert "ray_bootstrap_config.yaml" in inspect.getsource(usage_lib.get_cluster_config_to_report) + inspect.getsource(
        usage_stats_head
    )
    assert ray_constants.ENABLE_RAY_CLUSTER is False
