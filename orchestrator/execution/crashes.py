"""The errors that mean that a process or node was lost, rather than that the work itself failed.

The driver retries such work itself, because Ray's retries have no limit.
"""

from ray.exceptions import (
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    WorkerCrashedError,
)

from tasks.errors import LimitError

ATTEMPTS = 3
CRASHES = (WorkerCrashedError, RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)


class GaveUpError(LimitError):
    """A process died in every attempt. `what` names the process in the message, such as "its worker"."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} died {ATTEMPTS} times. It ran out of memory, hung beyond its time, or lost its node; "
            "the traceback has Ray's account."
        )


class TimeLimitError(LimitError):
    """An encoder did not answer within its time limit of `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"its encoder gave no answer for {seconds:g} s, and was ended. What it had embedded is kept. If loading "
            "the model or one batch needs longer, raise --encoder-timeout."
        )
