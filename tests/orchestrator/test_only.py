"""The same words of `--only` select the same results in a plan, a report, a table and Python."""

import io
import json

import polars as pl
import pytest

from orchestrator import make_table
from tests.support.synthetic import write_sweep

pytestmark = pytest.mark.usefixtures("stored")

MAIN = {
    "methods": ["zs_pair", "gde_prim", "gls_pair"],
    "weighting": ["uniform", "sample"],
    "whitening": ["none", "paper"],
    "shrinkage": [0.1, 0.5],
}


def test_a_filter_selects_the_same_results_everywhere(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments={"main": MAIN})).succeeded()
    for key, value, count in [
        ("weighting", "sample", 7),
        ("whitening", "paper", 8),
        ("shrinkage", 0.5, 5),
        ("gls_shrinkage", "tuned", 7),
        ("methods", "gde_prim", 6),
        ("shots", None, 13),
    ]:
        only = "--only", f"{key}={value or 'all'}"
        cells = json.loads(orch("sweep", "sweep.yaml", "--dry-run", "--json", *only).succeeded().out)["cells"]
        planned = {(cell["cell"], method) for cell in cells for method in cell["methods"]}
        reported = pl.read_csv(
            io.StringIO(orch("report", "--format", "csv", *only).succeeded().out), infer_schema=False
        )
        assert set(reported.select("cell", "method").rows()) == planned and len(planned) == count, key
        axes = "method,weighting,whitening,shrinkage"
        table = orch("table", "--rows", axes, "--format", "csv", *only).succeeded().out
        assert len(table.splitlines()) == 1 + count and make_table(rows=axes, only={key: value}).csv() == table
