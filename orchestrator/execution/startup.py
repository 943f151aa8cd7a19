"""Starting a private Ray for a sweep and noticing if it dies, or joining an existing Ray.

The private ("embedded") Ray listens only on loopback and contacts no other machine.

If one of its servers dies, `monitoring_ray` cancels the work. Otherwise Ray would hang for a minute and then end the
driver.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

from orchestrator import events
from orchestrator.cleanup import end_processes_in, followed_by
from orchestrator.ray_options import (
    LOOPBACK_ENVIRONMENT,
    POLL_SECONDS,
    WORKER_ENVIRONMENT,
    RayFailedError,
    bypassing_proxies,
    environment_with,
)
from orchestrator.termination import cancel_work
from tasks.atomic import require_writable
from tasks.errors import InputError, first_line
from tasks.hardware.cards import usable_cores

_FOLDER_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "TORCH_HOME",
    "XDG_CACHE_HOME",
    "RAY_TMPDIR",
    "TMPDIR",
    "RAY_AUTH_TOKEN_PATH",
)
# A socket's path has at most 107 bytes, and Ray adds over 70 to its temporary folder's.
_LONGEST_TEMPORARY_FOLDER = 28
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_GRACE_SECONDS = 15.0  # how long cancelled work has to stop cleanly


@contextmanager
def embedded_ray(**options: Any) -> Iterator[str | None]:
    """Start a private Ray, with `options` for `ray.init`, and yield its dashboard's URL (None if it has none).

    If this process has already joined a Ray, that Ray is used as it is and left running, and None is yielded.
    """
    # Workers start in a different working folder, so relative paths must be made absolute.
    folders = {
        name: str(Path(os.environ[name]).expanduser().absolute()) for name in _FOLDER_VARIABLES if os.getenv(name)
    }
    with environment_with(LOOPBACK_ENVIRONMENT | WORKER_ENVIRONMENT | folders | bypassing_proxies()):
        import ray

        from orchestrator.execution import ray_internals

        if ray.is_initialized():
            yield None
            return
        if ray_internals.listens_on_network():
            raise InputError(
                "Ray was imported before orch could confine it to this machine. Set the variable "
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before `import ray`, or call ray.init() yourself."
            )
        # With None, Ray starts its dashboard, but goes on without it if that fails, as it may on a busy machine.
        defaults: dict[str, Any] = {"include_dashboard": None}
        # Ray respects a container's CPU quota, but not the process's CPU affinity.
        if usable_cores() < ray_internals.counted_cpus():
            defaults["num_cpus"] = usable_cores()
        logs = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).resolve() / "ray/session_latest/logs"
        with _scratch_folder() as scratch, ExitStack() as stack:
            stack.callback(ray.shutdown)
            try:
                with ray_internals.no_cloud_probe(scratch):
                    url = _init(scratch, address="local", dashboard_host="127.0.0.1", **defaults | options)
            except Exception as error:  # Ray raises many types, even a bare `Exception`
                message = f"Ray did not start ({first_line(error)}). Its logs, if any, are in {logs}."
                raise RayFailedError(message) from error
            if not url and (defaults | options)["include_dashboard"] is None:
                events.note("Ray's dashboard did not start, so the work goes on without it")
            with monitoring_ray(ray_internals.server_processes(), str(ray_internals.logs_folder().resolve())):
                yield url


@contextmanager
def joined_ray(address: str) -> Iterator[str | None]:
    """Join the Ray at `address` as a driver, and yield its dashboard's URL.

    Raises:
        InputError: If no Ray answers at `address`.
    """
    with environment_with(WORKER_ENVIRONMENT | bypassing_proxies()):
        import ray

        if ray.is_initialized():
            yield None
            return
        try:
            if address != "auto":  # Ray itself would go on trying for many minutes
                _require_grpc(address)
            # A job's own runtime environment has these variables already.
            environment = None if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else {"env_vars": WORKER_ENVIRONMENT}
            with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
                url = _init(Path(scratch), address=address, runtime_env=environment)
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"no Ray answers at {address} ({first_line(error)}). Check --address and RAY_ADDRESS, start a cluster "
                "with `ray up`, or run on this machine with --local."
            ) from None
        try:
            yield url
        finally:
            ray.shutdown()


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield the folder in which Ray is started, and make sure that the paths of Ray's sockets are short enough.

    Batch systems give each of their jobs a long TMPDIR. Ray is then given a symbolic link to it in a short folder, so
    that Ray's logs and spilled objects still go where the machine's owners want them.

    Raises:
        InputError: If there is no short folder for that link.
    """
    tempfile.gettempdir()  # make `tempfile` cache the real folder, which outlasts the link
    folders = {name: Path(os.environ[name]) for name in ("RAY_TMPDIR", "TMPDIR") if os.getenv(name)}
    long = {name: folder for name, folder in folders.items() if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_FOLDER}
    short = next((name for name in _SHORT_FOLDERS if os.access(name, os.W_OK | os.X_OK)), None)
    for name, folder in long.items():
        if short is None:
            raise InputError(
                f"{name} ({folder}) is too long for Ray's sockets, and /tmp cannot be written. Set it to a folder "
                f"whose path has at most {_LONGEST_TEMPORARY_FOLDER} characters."
            )
        require_writable(folder, name)
        folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="orch-", dir=short if long else None)).resolve()
    with followed_by(end_processes_in, scratch, os.getsid(0), always=True):
        links = {name: scratch / str(number) for number, name in enumerate(long)}
        for name, link in links.items():
            link.symlink_to(long[name])
        with environment_with({name: str(link) for name, link in links.items()}):
            yield scratch


def _require_grpc(address: str) -> None:
    """Raise an `OSError` or a `ValueError` unless a gRPC server, such as Ray's, answers at `address`.

    The check sends the HTTP/2 connection preface, and expects a SETTINGS frame in reply.
    """
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        if connection.recv(9)[3:4] != b"\x04":
            raise ValueError(f"another server does; for a dashboard, write http://{address}")


def _init(scratch: Path, **options: Any) -> str | None:
    """Call `ray.init` from an empty folder, keep this process's handler of SIGTERM, and return the dashboard's URL."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    options = {"logging_level": logging.ERROR, "log_to_driver": False} | options
    try:
        with chdir(scratch):  # it goes on the workers' import path, where a user's tasks.py would shadow ours
            context = ray.init(**options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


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
        while not exited.wait(POLL_SECONDS):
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
