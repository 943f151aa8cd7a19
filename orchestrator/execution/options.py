"""How a command is to use Ray."""

from dataclasses import dataclass

CELL_SECONDS = 1800.0
GPU_WAIT_SECONDS = 1800.0


@dataclass(frozen=True)
class RayOptions:
    """The defaults are for an embedded Ray.

    Attributes:
        address: Of a Ray to join, as `ray.init` takes it. That is a cluster, whose nodes may come and go.
        cpu: Whether to use no GPU.
        keep_alive: Whether an embedded Ray stays up after the work, until Ctrl-C.
        cell_seconds: How long one try of a cell may run.
        gpu_wait_seconds: How long encoders wait on a cluster that has no GPU.
    """

    address: str | None = None
    cpu: bool = False
    keep_alive: bool = False
    cell_seconds: float = CELL_SECONDS
    gpu_wait_seconds: float = GPU_WAIT_SECONDS
