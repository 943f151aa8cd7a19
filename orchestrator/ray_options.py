"""The options and environment variables with which a command uses Ray."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tasks.hardware.cards import find_cards

CELL_SECONDS = 1800.0
GPU_WAIT_SECONDS = 1800.0
ENCODER_SECONDS = 1800.0
POLL_SECONDS = 0.1  # how often the driver looks whether a resource has become free
NUMERIC_ENVIRONMENT = {
    # After a matrix product, NumPy's idle threads would otherwise spin on the cores that torch needs next.
    "OPENBLAS_THREAD_TIMEOUT": "12",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, which makes a large array's first use much cheaper
}
# Ray reads the first of these when it is imported. Without it, servers listen on the machine's network address.
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
WORKER_ENVIRONMENT = {
    **NUMERIC_ENVIRONMENT,
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a Ray task that was given no GPU sees none
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working folder to its workers
}
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class RayOptions:
    """How a command uses Ray. By default Ray is embedded, which means that orch starts and stops it itself.

    Attributes:
        address: The address of a running Ray to join, as `ray.init` takes it. A joined Ray is treated as a cluster,
            whose nodes may come and go.
        cpu: Whether to use no GPU.
        keep_alive: Whether an embedded Ray stays up after the work, until Ctrl-C.
        cell_seconds: How long one attempt at a cell may run.
        gpu_wait_seconds: How long encoders wait on a cluster that has no GPU.
        encoder_seconds: How long an encoder may take to load, or to answer one request.
        always: Whether to start Ray even for cells that would be done sooner without it.
    """

    address: str | None = None
    cpu: bool = False
    keep_alive: bool = False
    cell_seconds: float = CELL_SECONDS
    gpu_wait_seconds: float = GPU_WAIT_SECONDS
    encoder_seconds: float = ENCODER_SECONDS
    always: bool = False

    def needs_ray(self) -> bool:
        """Return whether even a little work is to run on Ray. A time limit needs it, as only a process can be ended."""
        has_limit = (self.cell_seconds, self.encoder_seconds) != (CELL_SECONDS, ENCODER_SECONDS)
        return bool(self.address or self.always or self.keep_alive or has_limit or is_ray_running())

    def expects_gpus(self) -> bool:
        """Return whether encoders are to run on GPUs. On a cluster they are, even if it has none yet."""
        if self.cpu or self.address:
            return not self.cpu
        return "GPU" in sys.modules["ray"].cluster_resources() if is_ray_running() else bool(find_cards().found)


def is_ray_running() -> bool:
    """Return whether this process has started or joined a Ray, without importing Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


class RayFailedError(Exception):
    """The embedded Ray, which orch starts itself, did not start or has died."""


@contextmanager
def environment_with(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables within the context, or remove those whose value is None.

    The whole environment is restored afterwards, including any variables that Ray has set in the meantime.
    """
    before = dict(os.environ)
    try:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def bypassing_proxies() -> dict[str, str]:
    """Return the variables that add loopback to the user's `no_proxy`. Downloads still go through the proxy."""
    given = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if given.strip() == "*":
        return {}
    hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), *LOOPBACK_NAMES])))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
