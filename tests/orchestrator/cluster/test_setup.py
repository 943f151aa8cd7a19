"""The scripts with which a cluster file prepares each host."""

import os
import shutil
import subprocess
import sys

import pytest

from orchestrator import bundled

VERSION = "{}.{}".format(*sys.version_info)
# As on Debian without python3-venv: the folder is begun, and then pip cannot be put into it.
WITHOUT_ENSUREPIP = f"""#!/bin/sh
if [ "$2" = venv ]; then {sys.executable} "$@" --without-pip; echo "ensurepip is not available"; exit 1; fi
exec {sys.executable} "$@"
"""


@pytest.fixture
def host(tmp_path):
    """Run a shell command on a host whose home is the test's folder, with its `bin` first on the PATH."""
    shutil.copytree(bundled.FOLDER / "setup", tmp_path / "orch/setup")
    (tmp_path / "bin").mkdir()
    (tmp_path / "nothing.txt").touch()

    def run(command, **variables):
        env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.defpath}", "PIP_NO_INDEX": "1"} | variables
        return subprocess.run(["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def write_python(folder, script):
    (path := folder / "bin/python3").write_text(script)
    path.chmod(0o755)


@pytest.mark.slow
def test_a_half_made_environment_is_made_again_and_a_whole_one_is_kept(host, tmp_path):
    install = "bash orch/setup/install.sh {} -r nothing.txt".format
    write_python(tmp_path, WITHOUT_ENSUREPIP)
    done = host(install("python3"))
    assert done.returncode == 1 and f"sudo apt install python{VERSION}-venv" in done.stderr
    assert (tmp_path / "orch/venv/bin/python").exists()

    write_python(tmp_path, f'#!/bin/sh\nexec {sys.executable} "$@"')
    assert host(install("python3")).returncode == 0 and host("orch/venv/bin/pip --version").returncode == 0
    (mark := tmp_path / "orch/venv/mark").touch()
    for python in ("python3", "same-as-head"):
        assert host(install(python)).returncode == 0 and mark.exists()
    assert (tmp_path / ".bashrc").read_text().count("orch/venv/bin") == 1

    (tmp_path / "orch/venv/head-name").write_text("another-host\n")
    (tmp_path / "orch/venv/bin/python").unlink()
    assert "it shares" in host(install("same-as-head")).stderr and mark.exists()

    (tmp_path / "orch/setup/head-python").write_text("3.99\n")
    done = host(install("same-as-head"))
    assert done.returncode == 1 and "the head has Python 3.99, and this host has no python3.99" in done.stderr
    assert "there is no python3.98" in host(install("python3.98")).stderr and mark.exists()


def test_ray_starts_with_short_sockets_and_past_the_proxy(host, tmp_path):
    (tmp_path / "orch/venv/bin").mkdir(parents=True)
    (tmp_path / "orch/venv/bin/activate").touch()

    def environment(**variables):
        return dict(line.split("=", 1) for line in host(". orch/setup/environment.sh; env", **variables).stdout.split())

    found = environment(TMPDIR="/scratch/" + "x" * 40, OMP_NUM_THREADS="1", NO_PROXY=".lab", RAY_HEAD_IP="head")
    assert found["TMPDIR"] == "/tmp" and "OMP_NUM_THREADS" not in found
    assert found["no_proxy"].startswith(".lab,127.0.0.1,localhost,head") and found["NO_PROXY"] == found["no_proxy"]
    assert environment(TMPDIR="/scratch")["TMPDIR"] == "/scratch"
