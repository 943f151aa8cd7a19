"""Sweeps of reference data whose right values were computed elsewhere."""

import subprocess
import sys

import polars as pl
import pytest

from tests.support.command import metrics_of
from tests.support.synthetic import write_sweep


def test_the_conformance_sweep(reference, shared_ray, orch):
    assert orch("sweep", reference / "conformance" / "sweep.yaml").status == 0
    check = [sys.executable, reference / "conformance" / "check.py", "results/conformance/metrics.parquet"]
    done = subprocess.run(check, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.download
@pytest.mark.slow
def test_dinov2_small_on_photographs(reference, shared_ray, orch, tmp_path):
    sweep = write_sweep(
        tmp_path,
        models={"dino": {"encoder": "transformers", "name": "facebook/dinov2-small", "pooling": "cls"}},
        datasets={"veg": {"format": "table", "path": str(reference / "data" / "vegnet" / "labels.csv")}},
        experiments={
            "main": {"geometry": "spherical", "whitening": ["none", "paper"]},
            "gls": {"geometry": "spherical", "methods": "gls_pair"},
        },
    )
    assert orch("sweep", sweep).status == 0
    values = metrics_of(tmp_path).filter(pl.col("metric") == "hm_exact")["value"].to_list()
    assert values == pytest.approx([46.8, 44.7, 37.9, 53.6, 49.3, 49.5, 65.9], abs=1.5)
    report = orch("report").succeeded().out
    assert all(f"{value:.2f}" in report for value in values)
