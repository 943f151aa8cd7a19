"""Detecting that a server process of the Ray that orch started has died.

Without this check, Ray would hang for a minute and then end the driver.
"""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from subprocess import Popen

from orchestrator.interrupts import cancel_work
from orchestrator.ray_options import RayFailedError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 15.0  # how long cancelled work has to stop cleanly


@contextmanager
def monitoring_ray(servers: Mapping[str, Popen[bytes]], logs: str) -> Iterator[None]:
    """Cancel the work within the context if one of the `servers` ends.

    Raises:
        RayFailedError: If a server has ended. If the work is stuck inside Ray and cannot be cancelled, the message is
            printed instead and this process exits.
    """
    exited = threading.Event()

    def failure() -> RayFailedError | None:
        for name, process in servers.items():
            if (status := process.poll()) is not None:
                return RayFailedError(
                    f"Ray died: its {name} ended with status {status}, perhaps for lack of memory. Its logs are in "
                    f"{logs}. What was finished is cached; run again to go on."
                )
        return None

    def watch() -> None:
        while not exited.wait(_POLL_SECONDS):
            if (error := failure()) and cancel_work() and not exited.wait(_GRACE_SECONDS):
                print(f"error: {error}", file=sys.stderr, flush=True)
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException:
        if error := failure():
            raise error from None
        raise
    finally:
        exited.set()
