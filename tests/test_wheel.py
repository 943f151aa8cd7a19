"""The wheel, installed into an environment that borrows this one's libraries and not its orch."""

import os
import re
import shlex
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
def test_init_the_demo_and_the_tutorial_run_from_the_wheel(tmp_path, tiny_dinov2):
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
    model = f"--set=models.dinov2-s.name={tiny_dinov2}"
    assert "embed 216 images" in run("env/bin/orch", "sweep", "sweeps/demo.yaml", model)
    report = run("env/bin/orch", "report")
    assert len(report.splitlines()) <= 28 and "Can one drawing" in report and "Notices" not in report
    assert "What won" in run("env/bin/orch", "report", "--format", "html")
    assert "Nothing to compare" in run("env/bin/orch", "report", "--against", "paper")

    for kind, text in re.findall(r"(?ms)^```(yaml|sh)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text()):
        if kind == "yaml":
            (tmp_path / "study.yaml").write_text(text.replace("facebook/dinov2-small", str(tiny_dinov2)))
        else:
            printed = [run(f"env/bin/{line.split()[0]}", *shlex.split(line)[1:]) for line in text.splitlines()]
    assert len(set(re.findall(r"shapes/new/\S+", printed[-1]))) == 8 and (tmp_path / "table.tex").is_file()
