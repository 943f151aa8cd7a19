"""What may import what."""

import subprocess
import sys

import pytest

from tests.support.command import heavy_imports
from tests.support.synthetic import write_sweep


def test_the_numerics_and_the_embedder_run_on_a_bare_machine():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['polars', 'ray', 'orchestrator', 'pydantic']));"
        "import tasks.model.vector_scoring, tasks.encoders.embedder, tasks.methods.paper"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["sweep", "sweep.yaml", "--dry-run"]])
def test_help_and_planning_import_neither_torch_nor_ray(tmp_path, stored, tiny_dinov2, arguments):
    models = {"dino": {"encoder": "transformers", "name": str(tiny_dinov2)}}
    write_sweep(tmp_path, models=models | {"mine": {"encoder": "precomputed", "path": "mine.npz"}})
    assert heavy_imports(*arguments, cwd=tmp_path) == []
