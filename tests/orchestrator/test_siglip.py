"""Real vision-language models, on their published weights, from image files to a report."""

import numpy as np
import polars as pl
import pytest
from PIL import Image

from tests.support.command import embedded_counts, metrics_of
from tests.support.synthetic import write_sweep

pytestmark = [pytest.mark.download, pytest.mark.slow]
SIGLIP = {"encoder": "transformers", "name": "google/siglip-base-patch16-224"}


def value_of(table, **columns):
    return table.filter(**columns)["value"].item()


def test_siglip_on_a_few_fashion_photographs(reference, orch, tmp_path):
    fashion = reference / "data" / "fashion"
    table = pl.read_csv(fashion / "labels.csv").filter(
        pl.col("attr").is_in(["Black", "Blue", "Red"]), pl.col("obj").is_in(["Handbags", "Shirts", "Caps"])
    )
    table.group_by("attr", "obj", "split", maintain_order=True).head(2).write_csv(tmp_path / "labels.csv")
    datasets = {"toy": {"format": "table", "path": "labels.csv", "images": str(fashion)}}
    sweep = write_sweep(
        tmp_path, models={"m": SIGLIP}, datasets=datasets, experiments={"e": {"weighting": "alignment"}}
    )
    assert orch("sweep", sweep).status == 0 and orch("embed", sweep, "--output", "out").status == 0

    ours, theirs = np.load(tmp_path / "out/toy/m.npz"), np.load(fashion / "siglip-b.npz")
    for kind in ("image", "text"):
        rows = [theirs[f"{kind}s"].tolist().index(name) for name in ours[f"{kind}s"]]
        expected = theirs[f"{kind}_embeddings"][rows]
        assert len(rows) >= 15
        np.testing.assert_allclose(ours[f"{kind}_embeddings"], expected, rtol=2e-3, atol=2e-3)  # theirs is float16
    metrics, report = metrics_of(tmp_path), orch("report").succeeded()
    assert metrics["method"].n_unique() == 5 and value_of(metrics, method="zs_pair", metric="obj_acc") > 90
    assert report.status == 0 and "ZS-Pair" in report.out


def test_the_stored_siglip_embeddings_of_all_fashion_photographs(reference, orch, tmp_path):
    fashion = reference / "data" / "fashion"
    models = {"m": {"encoder": "precomputed", "path": str(fashion / "siglip-b.npz"), "geometry": "spherical"}}
    datasets = {"toy": {"format": "table", "path": str(fashion / "labels.csv")}}
    sweep = write_sweep(
        tmp_path, models=models, datasets=datasets, experiments={"e": {"methods": ["zs_pair", "gls_pair"]}}
    )
    assert orch("sweep", sweep).status == 0
    assert metrics_of(tmp_path).filter(metric="hm_exact")["value"].to_list() == pytest.approx([38.2, 63.6], abs=0.1)


def test_siglip_2_is_asked_in_lower_case(orch, tmp_path):
    rows = ["image,attr,obj,split"]
    for number, (colour, split) in enumerate([("red", "train"), ("blue", "train"), ("red", "test"), ("blue", "test")]):
        Image.new("RGB", (32 + number, 32), colour).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{colour},square,{split}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    capitals = {"pair": "A Photo of a {attr} {obj}", "phrases": {"red": "Red"}}
    experiments = {"lower": {"methods": "zs_pair"}, "capitals": {"methods": "zs_pair", "prompts": capitals}}
    models = {"m": SIGLIP | {"name": "google/siglip2-base-patch16-224"}}
    assert orch("sweep", sweep := write_sweep(tmp_path, models=models, experiments=experiments)).status == 0
    assert embedded_counts(tmp_path, "prompts") == [2]
    assert metrics_of(tmp_path).filter(metric="pair_acc")["value"].to_list() == [100, 100]

    assert orch("embed", sweep, "--output", "out").status == 0
    exported = np.load(tmp_path / "out/toy/m.npz")
    vectors = dict(zip(exported["texts"].tolist(), exported["text_embeddings"].tolist(), strict=True))
    assert vectors["A Photo of a Red square"] == vectors["a photo of a red square"]
