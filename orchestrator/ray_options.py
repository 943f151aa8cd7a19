"""How a command is to use Ray."""

from dataclasses import dataclass

CELL_SECONDS = 1800.0
GPU_WAIT_SECONDS = 1800.0
ENCODER_SECONDS = 1800.0
WORKER_ENVIRONMENT = {
    "OPENBLAS_THREAD_TIMEOUT": "12",  # after a product, NumPy's threads would spin on the cores that torch needs next
    "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, which makes a large array's first use much cheaper
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a task that was given no GPU sees none
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working folder to its workers
}


@dataclass(frozen=True)
class RayOptions:
    """The defaults are for an embedded Ray.

    Attributes:
        address: Of a Ray to join, as `ray.init` takes it. That is a cluster, whose nodes may come and go.
        cpu: Whether to use no GPU.
        keep_alive: Whether an embedded Ray stays up after the work, until Ctrl-C.
        cell_seconds: How long one try of a cell may run.
        gpu_wait_seconds: How long encoders wait on a cluster that has no GPU.
        encoder_seconds: How long an encoder may take to load, or to answer one request.
    """

    address: str | None = None
    cpu: bool = False
    keep_alive: bool = False
    cell_seconds: float = CELL_SECONDS
    gpu_wait_seconds: float = GPU_WAIT_SECONDS
    encoder_seconds: float = ENCODER_SECONDS


class RayFailedError(Exception):
    """The Ray that orch runs itself did not start, or has died."""
