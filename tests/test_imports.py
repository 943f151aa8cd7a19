"""What may import what."""

import ast
import subprocess
import sys

import pytest

from tests.support.command import ROOT, heavy_imports
from tests.support.synthetic import write_sweep


def test_tasks_never_imports_the_orchestrator_or_ray():
    imported = set()
    for path in (ROOT / "tasks").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert "torch" in imported
    assert not imported & {"orchestrator", "ray"}


def test_the_numerics_and_the_embedder_run_on_a_bare_machine():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['polars', 'ray', 'orchestrator', 'pydantic']));"
        "import tasks.cells.evaluate, tasks.encoders.running.embedder, tasks.methods.tangent, tasks.methods.zero_shot"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["sweep", "sweep.yaml", "--dry-run"]])
def test_help_and_planning_import_neither_torch_nor_ray(tmp_path, stored, tiny_dinov2, arguments):
    models = {"dino": {"encoder": "transformers", "name": str(tiny_dinov2)}}
    write_sweep(tmp_path, models=models | {"mine": {"encoder": "precomputed", "path": "mine.npz"}})
    assert heavy_imports(*arguments, cwd=tmp_path) == []
