"""A connection to a cluster's dashboard, through an SSH tunnel if `ray up` started the cluster.

Ray's `JobSubmissionClient` submits jobs. Everything else uses Ray's REST API directly, because that client has no time
limit, so it would wait forever on a lost connection, and because it cannot download a node's files.
"""

import logging
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import requests
import yaml

from orchestrator.cluster.target import Target
from orchestrator.ray_options import LOOPBACK_NAMES, bypassing_proxies, environment_with
from tasks.errors import InputError, first_line, suggest
from tasks.textfile import read_text

MARK = "orch"  # the metadata key that marks a job as orch's; its value is the job's name

_SILENCE_SECONDS = 30  # a dashboard that is silent for this long counts as unreachable
_TRANSFER_SECONDS = 300  # the most that the dashboard allows for one file; its default is 30
_CHUNK_BYTES = 1 << 20
DASHBOARD_PORT = 8265
PLACEHOLDER = "YOUR_"

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ExitOnForwardFailure=yes", "LogLevel=ERROR")
_READY = b"orch-tunnel"


class Link:
    """A client of one Ray dashboard. Its methods raise `ConnectionError` if the dashboard does not answer."""

    def __init__(self, url: str) -> None:
        self.url, self._session = url, requests.Session()
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        token = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text().strip() if file.is_file() else "")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._session.trust_env = urlsplit(url).hostname not in LOOPBACK_NAMES  # a proxy cannot reach loopback

    def jobs(self) -> list[dict[str, Any]]:
        """Return Ray's records of the jobs that orch submitted, oldest first."""
        try:
            ours = [job for job in self._ask("/api/jobs/").json() if MARK in (job.get("metadata") or {})]
        except (ValueError, AttributeError, TypeError):
            raise ConnectionError("what answers there is no Ray dashboard") from None
        return sorted(ours, key=lambda job: job["start_time"])

    def find(self, name: str | None) -> dict[str, Any]:
        """Return the record of the job that `name` refers to.

        `name` is a job's id or name, and None matches every job. Among several matches, the oldest running job is
        preferred, then the latest sweep, then the latest job of any kind.

        Raises:
            InputError: If no job matches.
        """
        jobs = self.jobs()
        if found := [job for job in jobs if name in (None, job["submission_id"], job["metadata"][MARK])]:
            sweeps = [job for job in found if job["submission_id"].startswith("orch-sweep-")]
            return next(filter(is_running, found), (sweeps or found)[-1])
        if name is None or not jobs:
            raise InputError("the cluster has had no job of orch since it was started. Run `orch sweep`.")
        raise InputError(f"there is no job {name!r}. {suggest(name, [job['submission_id'] for job in jobs[-10:]])}")

    def job(self, job_id: str) -> dict[str, Any]:
        """Return Ray's record of a job."""
        return self._ask(f"/api/jobs/{job_id}").json()

    def output(self, job_id: str) -> str:
        """Return everything that a job has printed."""
        return self._ask(f"/api/jobs/{job_id}/logs").json()["logs"]

    def stop(self, job_id: str) -> None:
        """Ask a job to stop."""
        self._ask(f"/api/jobs/{job_id}/stop", method="POST")

    def download(self, job: dict[str, Any], name: str, target: IO[bytes]) -> None:
        """Copy the file `name` from the log folder of a job's node into `target`. A missing file copies nothing."""
        if not job.get("driver_node_id"):
            return
        asked = {"node_id": job["driver_node_id"], "filename": name, "lines": -1, "timeout": _TRANSFER_SECONDS}
        with self._ask("/api/v0/logs/file", asked, is_download=True) as response:
            try:
                target.writelines(response.iter_content(_CHUNK_BYTES) if response.ok else ())
            except requests.RequestException:
                raise ConnectionError(f"{name} did not arrive whole") from None

    def submit(self, job_id: str, metadata: dict[str, str], entrypoint: str, runtime_env: dict[str, Any]) -> None:
        """Upload a job's working folder, and start the job."""
        # Ray's client would let these variables win over the address that it is given.
        with environment_with({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None, **bypassing_proxies()}):
            from ray.job_submission import JobSubmissionClient

            logging.disable(logging.INFO)
            try:
                client = JobSubmissionClient(self.url, headers=dict(self._headers))
                client.submit_job(
                    entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env, metadata=metadata
                )
            except (RuntimeError, requests.RequestException) as error:
                raise ConnectionError(f"it refused the job ({str(error).strip().splitlines()[-1]})") from error
            finally:
                logging.disable(logging.NOTSET)

    def _ask(
        self, path: str, query: Any = None, *, method: str = "GET", is_download: bool = False
    ) -> requests.Response:
        """Send a request to the dashboard, and return the response.

        A download's response is streamed, and may have an error status because the file does not exist yet.
        """
        try:
            response = self._session.request(
                method, self.url + path, query, headers=self._headers, timeout=_SILENCE_SECONDS, stream=is_download
            )
        except requests.RequestException:
            raise ConnectionError(f"its dashboard does not answer{self._about_proxy()}") from None
        if response.status_code in (401, 403):
            raise InputError(
                "the cluster wants another token. Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its head."
            )
        if not response.ok and not is_download:
            raise ConnectionError(
                f"its dashboard answers {response.status_code} {response.reason}{self._about_proxy()}"
            )
        return response

    def _about_proxy(self) -> str:
        """Return a hint to add to an error message if requests go through a proxy, or else an empty string."""
        proxies = requests.utils.get_environ_proxies(self.url) if self._session.trust_env else {}
        if not requests.utils.select_proxy(self.url, proxies):
            return ""
        return f" through the proxy that this shell sets; to go directly, add {urlsplit(self.url).hostname} to no_proxy"


def is_running(job: dict[str, Any]) -> bool:
    """Return whether a job is pending or running."""
    return job["status"] in ("PENDING", "RUNNING")


@contextmanager
def connect(target: Target) -> Iterator[Link]:
    """Yield a link to the target's dashboard, after checking that it answers. A cluster file gets an SSH tunnel.

    Raises:
        InputError: If the cluster is not up, or the connection is lost and the caller does not handle that.
    """
    try:
        with ExitStack() as stack:
            link = Link(stack.enter_context(tunnel(Path(target.file))) if target.file else str(target.address))
            link.jobs()
            yield link
    except BrokenPipeError:
        raise
    except ConnectionError as error:
        raise target.not_up(str(error)) from None


@contextmanager
def tunnel(file: Path) -> Iterator[str]:
    """Open a tunnel to the head of the cluster that `file` describes, and yield the dashboard's local URL.

    Raises:
        InputError: If the file is not a cluster file.
        ConnectionError: If the head cannot be reached.
    """
    login, port = _login(file), _free_port()
    command = ["ssh", *(f"-o{option}" for option in _OPTIONS), "-L", f"127.0.0.1:{port}:127.0.0.1:{DASHBOARD_PORT}"]
    with tempfile.TemporaryFile() as errors:
        try:
            # `cat` exits when its input closes, so the tunnel closes with this process, even if that is killed.
            ssh = subprocess.Popen(
                [*command, *login, f"echo {_READY.decode()}; cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise InputError("reaching a cluster needs the `ssh` command. Install OpenSSH, or use --address.") from None
        with ssh:
            try:
                if not any(_READY in line for line in ssh.stdout or ()):
                    errors.seek(0)
                    raise ConnectionError(
                        errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "ssh failed"
                    )
                yield f"http://127.0.0.1:{port}"
            finally:
                ssh.terminate()


def _login(file: Path) -> list[str]:
    """Return the `ssh` arguments for logging in to the head: options, key, user and host."""
    config = _read(file)
    provider = config["provider"]
    if provider.get("type") == "local" and "head_ip" in provider:
        head = str(provider.get("external_head_ip") or provider["head_ip"])
        options = ["StrictHostKeyChecking=accept-new"]
        if head.startswith(PLACEHOLDER):
            raise ConnectionError("its head_ip has not been filled in")
    else:  # clouds reuse an address for different machines, so no host key is kept, as in Ray's launcher
        head, config = _ask_provider(config)
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
    auth = config.get("auth") or {}
    if auth.get("ssh_proxy_command"):
        options.append(f"ProxyCommand={auth['ssh_proxy_command']}")
    key = ["-i", str(Path(auth["ssh_private_key"]).expanduser())] if auth.get("ssh_private_key") else []
    user = ["-l", str(auth["ssh_user"])] if auth.get("ssh_user") else []
    return [*(f"-o{option}" for option in options), *key, *user, "--", head]


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ConnectionError("there is no such file")
    try:
        config = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise InputError(f"{file}: broken YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not isinstance(config.get("provider"), dict):
        raise InputError(f"{file}: this is no cluster file, as it has no `provider`.")
    return config


def _ask_provider(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the head's address from the cloud provider, and the configuration with the launcher's SSH key added."""
    from ray.autoscaler import sdk

    try:
        return sdk.get_head_node_ip(config), sdk.bootstrap_config(config)
    except Exception as error:  # each cloud's library raises errors of its own, and may not be installed
        raise ConnectionError(first_line(error)) from error


def _free_port() -> int:
    """Return a free local port, preferring the dashboard's usual port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):
            probe.bind(("127.0.0.1", DASHBOARD_PORT))
            return DASHBOARD_PORT
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
