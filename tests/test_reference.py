"""Sweeps of reference data whose right values were computed elsewhere."""

import subprocess
import sys
from itertools import product

import polars as pl
import pytest

import orchestrator
from tests.support.command import ROOT, embedded_counts, metrics_of
from tests.support.synthetic import write_image, write_sweep


def test_the_conformance_sweep(reference, shared_ray, orch):
    assert orch("sweep", reference / "conformance" / "sweep.yaml").status == 0
    check = [sys.executable, reference / "conformance" / "check.py", "results/conformance/metrics.parquet"]
    done = subprocess.run(check, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.download
@pytest.mark.slow
def test_dinov2_small_on_photographs(reference, orch, tmp_path):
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


SNEAKERS = "Shoes.Sneakers.and.Athletic.Shoes"
MATERIALS = ["Canvas", "Leather", "Rubber", "Suede"]
SHOES = ["Boots.Ankle", "Boots.Mid-Calf", "Sandals", "Shoes.Heels", "Shoes.Oxfords", SNEAKERS]
# The best of those pairs for each image, by open_clip alone in float32, with the paper's preprocessing and prompts.
CLIP_PREDICTIONS = {
    "ut-zappos/ut-zap50k-images": {
        "Slippers/Boot/Minnetonka/101404.231.jpg": ("Suede", "Boots.Ankle"),
        "Boots/Ankle/UGG/7842900.171639.jpg": ("Suede", "Boots.Mid-Calf"),
        "Boots/Ankle/Pazitos/8002739.309546.jpg": ("Rubber", "Boots.Ankle"),
        "Boots/Mid-Calf/Geox Kids/8031192.504.jpg": ("Rubber", SNEAKERS),
        "Slippers/Slipper Flats/O'Neill/8048520.336.jpg": ("Suede", SNEAKERS),
        "Sandals/Flat/Merrell/8075750.20.jpg": ("Leather", "Sandals"),
    },
    "fashion/images": {
        "11842.jpg": ("Canvas", SNEAKERS),
        "11514.jpg": ("Leather", "Shoes.Heels"),
        "18544.jpg": ("Suede", "Shoes.Heels"),
        "11903.jpg": ("Leather", "Shoes.Heels"),
    },
}


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.parametrize("folder", CLIP_PREDICTIONS)
def test_the_papers_clip_on_shoes(reference, orch, tmp_path, folder):
    if not (images := reference / "data" / folder).is_dir():
        pytest.skip(f"ORCH_REFERENCE_DIR has no data/{folder}")
    expected = CLIP_PREDICTIONS[folder]
    rows = [(images / name, "Canvas", "Sandals", "test") for name in expected]
    for seed, pair in enumerate(product(MATERIALS, SHOES)):  # these only supply the vocabulary, and are not embedded
        write_image(tmp_path / f"{seed}.png", seed)
        rows.append((f"{seed}.png", *pair, "train"))
    (tmp_path / "labels.csv").write_text(
        "image,attr,obj,split\n" + "".join("{},{},{},{}\n".format(*row) for row in rows)
    )
    only = [f"--only={each}" for each in ("model=clip-l", "dataset=ut-zappos", "method=zs_pair")]
    dataset = f"--set=datasets.ut-zappos={{format: table, path: '{tmp_path / 'labels.csv'}'}}"
    orch("sweep", ROOT / "sweeps/paper.yaml", "--local", "--set=name=test", dataset, *only).succeeded()
    found = orchestrator.predictions(orchestrator.load_run("test"), method="zs_pair")
    assert found.select("predicted_attr", "predicted_obj").rows() == list(expected.values())
    assert embedded_counts(tmp_path) == [len(expected)]
