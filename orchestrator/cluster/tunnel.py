"""An SSH tunnel to the dashboard of a cluster that `ray up` started."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from tasks.errors import InputError, first_line
from tasks.textfile import read_text

DASHBOARD_PORT = 8265
PLACEHOLDER = "YOUR_"

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ExitOnForwardFailure=yes", "LogLevel=ERROR")
_READY = b"orch-tunnel"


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
