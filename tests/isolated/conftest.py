"""Tests that mount file systems, make networks and run `ray stop`. `make test-cluster` gives them namespaces."""

import os
import socket
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated():
    own_network = {name for _, name in socket.if_nameindex()} <= {"lo", "sit0", "tunl0", "ip6tnl0"}
    if not (own_network and os.getppid() == 1 and b"tests/isolated" in Path("/proc/1/cmdline").read_bytes()):
        pytest.skip("it needs namespaces of its own: run `make test-cluster`")
    for command in ("link set lo up", "link add lab type bridge", "addr add 10.77.0.1/24 dev lab", "link set lab up"):
        subprocess.run(["ip", *command.split()], check=True)
