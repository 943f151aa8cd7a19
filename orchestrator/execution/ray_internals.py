"""Everything for which orch imports Ray's private modules, because Ray has no public way to do it.

Check this file when the pinned version of Ray changes.
"""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

from ray._private import ray_constants, services, utils, worker

from orchestrator.ray_options import environment_with


def listens_on_network() -> bool:
    """Return whether a Ray that this process starts would listen on the machine's network address."""
    return bool(ray_constants.ENABLE_RAY_CLUSTER)


def counted_cpus() -> int:
    """Return the number of CPU cores that Ray would give this machine."""
    return int(utils.get_num_cpus())


def logs_folder() -> Path:
    """Return the folder of logs of the Ray node that this process has joined. The dashboard serves its files."""
    return Path(_node().get_logs_dir_path())


def server_processes() -> dict[str, Popen[bytes]]:
    """Return, by name, the two processes without which the Ray that this process started cannot work."""
    return {name: _node().all_processes[name][0].process for name in ("gcs_server", "raylet")}


@contextmanager
def no_cloud_probe(home: Path) -> Iterator[None]:
    """Keep the dashboard process from asking cloud metadata addresses which cloud it is in.

    Ray has no setting for this. The dashboard skips the probe only if its home folder holds a cluster launcher's
    configuration, so it is started with `home` as such a folder. Workers keep the real home, with its model caches.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    start_dashboard = services.start_api_server

    def start_at_home(*args: Any, **kwargs: Any) -> Any:
        moved = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        if (token := Path.home() / ".ray" / "auth_token").exists():
            moved["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
        with environment_with(moved):
            return start_dashboard(*args, **kwargs)

    services.start_api_server = start_at_home
    try:
        yield
    finally:
        services.start_api_server = start_dashboard


def _node() -> Any:
    return worker.global_worker.node
