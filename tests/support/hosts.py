"""Machines of a lab: each is an sshd with a network, processes and a home of its own, on the bridge `lab`."""

import os
import pwd
import site
import socket
import subprocess
import sys
import venv
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import wait_for

HOME = "/mnt"  # each host's home is mounted here

_BOOT = """
set -e
until ip link set "$1" up 2>/dev/null; do sleep 0.05; done
ip link set lo up; ip addr add "$2/24" dev "$1"; hostname "$1"
mount --bind "$3" /mnt; mount --bind /mnt/passwd /etc/passwd; mount -t tmpfs hidden "$4"
mount -t tmpfs run /run; mkdir /run/sshd
/usr/sbin/sshd -D -f /dev/null -h /mnt/host_key -o UsePAM=no -o StrictModes=no -o AuthorizedKeysFile=/mnt/key.pub &
wait
"""
# With no route to the outside, Ray is pointed at the bridge to find its own address.
_CUSTOMISE = """
import importlib.machinery, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_wrap(module):
            run(module)
            real = module.node_ip_address_from_perspective
            module.node_ip_address_from_perspective = lambda address=None: real("10.77.0.1:9")

        spec.loader.exec_module = run_and_wrap
        return spec

sys.meta_path.insert(0, Finder())
"""


def passwd_with_home(home):
    rows = [
        [*map(str, user[:5]), *((str(home), "/bin/bash") if user.pw_uid == 0 else user[5:])] for user in pwd.getpwall()
    ]
    return "".join(":".join([row[0], "*", *row[2:]]) + "\n" for row in rows)


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


@contextmanager
def host(name, address, home, *, key, hidden):
    """A host that admits `key`, and cannot see the folder `hidden`, in which its `home` lies."""
    _furnish(home, key)
    namespaces = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    with subprocess.Popen(
        [*namespaces, "bash", "-c", _BOOT, "boot", name, address, home, hidden], env=env, cwd="/"
    ) as box:
        try:
            wait_for(lambda: Path(f"/proc/{box.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
            for command in (f"add to-{name} type veth peer {name} netns {box.pid}", f"set to-{name} master lab up"):
                subprocess.run(["ip", "link", *command.split()], check=True)
            wait_for(lambda: _listens(address), 30)
            yield box
        finally:
            box.kill()


def _listens(address):
    with socket.socket() as probe:
        probe.settimeout(0.5)
        return probe.connect_ex((address, 22)) == 0


def _furnish(home, key):
    """There is no package index, so the host's environment borrows this one's libraries, and not its orch."""
    (home / "tmp").mkdir(parents=True)
    (home / "passwd").write_text(passwd_with_home(HOME))
    (home / "key.pub").write_text(key.with_suffix(".pub").read_text())
    make_key(home / "host_key")
    variables = f"TMPDIR={HOME}/tmp RAY_TMPDIR={HOME}/tmp PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0"
    (home / ".bashrc").write_text(f"export {variables} RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/\n")

    folder, inside = home / "orch" / "venv", f"{HOME}/orch/venv"
    venv.create(folder, symlinks=True)
    (activate := folder / "bin" / "activate").write_text(activate.read_text().replace(str(folder), inside))
    for name, module in (("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts")):
        script = f"#!{inside}/bin/python\nimport sys\nfrom {module} import main\nsys.exit(main())\n"
        (folder / "bin" / name).write_text(script)
        os.chmod(folder / "bin" / name, 0o755)  # noqa: PTH101
    packages = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    (packages / "borrowed.pth").write_text(f"{site.getsitepackages()[0]}\nimport own_address\n")
    (packages / "own_address.py").write_text(_CUSTOMISE)
