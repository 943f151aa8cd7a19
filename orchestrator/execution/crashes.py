"""The ways in which work is lost through no error of its own. The driver retries it, as Ray's retries have no limit."""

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
    """The process of `what` has died at every attempt."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} died {ATTEMPTS} times. It ran out of memory, hung beyond its time, or lost its node; "
            "the traceback has Ray's account."
        )


class TimeLimitError(LimitError):
    """An encoder has given no answer in the `seconds` that it may take."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"its encoder gave no answer for {seconds:g} s, and was ended. What it had embedded is kept. If loading "
            "the model or one batch needs longer, raise --encoder-timeout."
        )
