"""The wheel, installed into an environment that borrows this one's libraries and not its orch."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support.command import ROOT

WANTED = {
    "pyproject.toml",
    "README.md",
    "orchestrator",
    "tasks",
    "sweeps",
    "results",
    "cluster.yaml",
    "cluster.aws.yaml",
}


@pytest.mark.slow
def test_init_the_demo_and_the_report_run_from_the_wheel(tmp_path, tiny_dinov2):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=lambda at, names: set(names) - WANTED if at == str(ROOT) else ()
    )
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", "dist", source)
    shutil.rmtree(source)
    venv.create(tmp_path / "env", symlinks=True)
    run(*pip, "--python", "env/bin/python", "install", "--no-deps", "--no-index", *(tmp_path / "dist").iterdir())
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert run("env/bin/python", "-c", "import orchestrator; print(orchestrator.__file__)").startswith(str(packages))

    run("env/bin/orch", "init")
    smaller = (
        f"models.dinov2-s.name={tiny_dinov2}",
        "datasets.shapes.images_per_pair=4",
        "experiments.tuned.strength=1",
    )
    assert "13 computed" in run("env/bin/orch", "sweep", "sweeps/demo.yaml", *(f"--set={change}" for change in smaller))
    assert "What won" in run("env/bin/orch", "report", "--format", "html", "--experiment", "groups")
    assert "Nothing to compare" in run("env/bin/orch", "report", "--against", "paper")
