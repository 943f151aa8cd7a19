"""A Ray of several nodes on this machine's loopback. A process of its own runs it, which this file is."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from orchestrator.cleanup import end_processes_in, followed_by
from tests.support.command import ROOT

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "0123456789abcdef",
    "RAY_health_check_period_ms": "1000",
}


class Nodes:
    """`env` is what a client needs. The head has two cores and no GPU."""

    def __init__(self, process, env):
        self._process, self.env = process, env
        self.address, self.dashboard = self._answer()

    def add(self, *, gpus, cpus=1):
        """Returns the node's id."""
        return self._ask({"num_cpus": cpus, "num_gpus": gpus})

    def kill(self, node):
        self._ask(node)

    def _ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(next(line for line in self._process.stdout if line.startswith("= "))[2:])


@contextmanager
def running_nodes(home):
    """`home` is the head's `ORCH_HOME`, and holds its cache."""
    scratch = os.path.realpath(tempfile.mkdtemp())  # a short path, for Ray's sockets
    # Ray's agents outlive their nodes, and would go on writing logs into the folder while it is deleted.
    with followed_by(end_processes_in, scratch, os.getsid(0), always=True):
        env = os.environ | _ENVIRONMENT | {"RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN_PATH": ""}
        own = {"ORCH_HOME": str(home), "ORCH_CACHE": str(home / "cache")}
        own["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])  # noqa: PTH120
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=env | own, **pipes) as process:
            yield Nodes(process, env)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _serve():
    from ray.cluster_utils import Cluster

    os.chdir(os.environ["RAY_TMPDIR"])  # `end_processes_in` knows Ray's processes by their working folder
    ports = {"dashboard_port": _free_port(), "dashboard_agent_listen_port": _free_port()}
    head = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1", **ports}
    cluster, nodes = Cluster(initialize_head=True, head_node_args=head), {}
    try:
        print("=", json.dumps([cluster.address, f"http://127.0.0.1:{ports['dashboard_port']}"]), flush=True)
        for request in map(json.loads, sys.stdin):
            if isinstance(request, dict):
                node = cluster.add_node(
                    # Like real machines, each unpacks a job's files into a folder of its own.
                    **request,
                    dashboard_agent_listen_port=(port := _free_port()),
                    runtime_env_dir_name=f"node{port}",
                )
                nodes[node.node_id] = node
            else:
                cluster.remove_node(node := nodes.pop(request), allow_graceful=False)
            print("=", json.dumps(node.node_id), flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _serve()
