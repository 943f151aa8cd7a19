"""`orch search`, and the probabilities of `orch predict`."""

import io
import json
import shutil

import numpy as np
import polars as pl
import pytest

from orchestrator import load_run, predictions, run_sweep
from orchestrator.cache.embeddings import EmbeddingStore
from tests.support.study import write_study
from tests.support.synthetic import make_labels, write_images, write_sweep


def table_of(done):
    return pl.read_csv(io.StringIO(done.succeeded().out))


@pytest.mark.parametrize("method", ["gls_pair", "zs_pair", "zs_prim", "fused_pair"])
def test_search_ranks_by_the_probabilities_that_predict_gives(orch, tmp_path, stored, method):
    assert orch("fit", write_sweep(tmp_path, experiments={"main": {"methods": method}})).status == 0
    done = orch("predict", "model.safetensors", "mine.npz", "--top", 100, "--format", "csv").succeeded()
    guesses = table_of(done)
    assert done.err == "" and np.allclose(guesses.group_by("image").agg(pl.sum("probability"))["probability"], 1)
    run_sweep("sweep.yaml", quiet=True)
    both = predictions(load_run()).join(guesses.filter(rank=1), on="image")
    assert both.select("attr_right", "obj_right").rows() == both.select("calibrated_attr", "calibrated_obj").rows()

    for query, column in (
        (("--attr", "A0", "--obj", " o0"), "probability"),
        (("--attr", "a0"), "attr_probability"),
        (("--obj", "o0"), "obj_probability"),
    ):
        found = table_of(
            orch("search", "model.safetensors", "mine.npz", *query, "--top", 7, "--format", "csv").succeeded()
        )
        expected = guesses.filter(attr="a0", obj="o0").sort(column, descending=True).head(7)
        assert found["image"].equals(expected["image"]) and np.allclose(found["probability"], expected[column])


def test_a_second_search_embeds_only_what_is_new(orch, tmp_path, monkeypatch):
    count = write_study(tmp_path, concepts=3, experiments={"main": {"methods": "gls_pair"}})
    assert orch("fit", "sweep.yaml").status == 0
    embedded, add = [], EmbeddingStore.add
    monkeypatch.setattr(EmbeddingStore, "add", lambda own, keys, rows: embedded.extend(keys) or add(own, keys, rows))

    def search(*options):
        embedded.clear()
        return orch("search", "model.safetensors", "images", "--attr", "a1", "--top", 999, *options).succeeded().out

    first = search("--cache", "other")
    assert len(embedded) == count
    assert search("--cache", "other") == first and not embedded
    assert search() == first and not embedded  # the fit embedded these

    shutil.copy("images/0.png", name := "images/=<script>\x1b[31m.png")
    (tmp_path / "images/1.png").write_bytes((tmp_path / "images/1.png").read_bytes() + b"changed")
    for _ in range(2):
        for suffix in ("html", "csv", "jsonl", "txt"):
            search("--output", f"found.{suffix}")
    page = (tmp_path / "found.html").read_text()
    assert page.count("data:image/jpeg") == count + 1 and "<script" not in page and "\x1b" not in page
    assert name in [json.loads(line)["image"] for line in (tmp_path / "found.jsonl").read_text().splitlines()]
    assert "\x1b" not in (tmp_path / "found.txt").read_text()
    assert search("--cache", "labels.csv/unwritable") and len(embedded) == count


def test_what_cannot_be_searched_for_is_refused(orch, tmp_path, stored):
    def refusal(*options):
        return orch("search", "model.safetensors", "mine.npz", *options).refused().err

    assert (
        orch("fit", write_sweep(tmp_path, experiments={"main": {"methods": "int_prim", "world": "closed"}})).status == 0
    )
    assert "--attr, --obj or both" in refusal()
    assert "Did you mean 'o1'" in refusal("--obj", "o1x")
    assert "is not known to be as orch wrote it" in refusal("--obj", "o1", "--output", "labels.csv")
    assert "unknown format" in refusal("--obj", "o1", "--format", "pdf")
    assert orch("search", "model.safetensors", "mine.npz", "--obj", "o1", "--output", "sheet.html").status == 0
    assert "no picture" in (tmp_path / "sheet.html").read_text()

    assert (
        orch("fit", write_sweep(tmp_path, experiments={"main": {"methods": "zs_prim", "task": "robustness"}})).status
        == 0
    )
    assert "Give --obj alone" in refusal("--attr", "a1")
    found = table_of(
        orch("search", "model.safetensors", "mine.npz", "--obj", "o1", "--top", 3, "--format", "csv").succeeded()
    )
    assert found.join(pl.read_csv("labels.csv"), on="image")["obj"].mode().item() == "o1"


def test_a_fit_that_can_spare_no_image_says_that_it_is_not_calibrated(orch, tmp_path, stored):
    pl.read_csv("labels.csv").filter(attr="a0", split="train").unique("obj").write_csv("labels.csv")
    sweep = write_sweep(tmp_path, experiments={"main": {"methods": "gls_pair"}})
    assert "too sure" in orch("fit", sweep).succeeded().err
    assert "not calibrated" in orch("predict", "model.safetensors", "mine.npz").succeeded().err


@pytest.mark.slow
def test_new_images_take_the_sweeps_gpu_path_and_its_cache(orch, tmp_path, tiny_dinov2, gpu, monkeypatch):
    write_images(tmp_path, make_labels(attrs=3, objs=3, most=3), ".jpg")
    models = {"m": {"encoder": "transformers", "name": str(tiny_dinov2)}}
    orch("fit", write_sweep(tmp_path, models=models, experiments={"main": {"methods": "gde_pair"}})).succeeded()

    def predict(*options):
        given = ("--output", "found.csv", "--top", 1, "--set", f"name={tiny_dinov2}", *options)
        return orch("predict", "model.safetensors", "images", *given).succeeded().out, pl.read_csv("found.csv")

    _, on_cpu = predict()
    with gpu(), monkeypatch.context() as patch:
        patch.setattr("orchestrator.execution.new_images.NewImages._is_on_gpu", True)
        _, on_gpu = predict("--cache", "other")
    assert on_gpu.select("image", "attr", "obj").equals(on_cpu.select("image", "attr", "obj"))
    _, cached = predict("--cache", "other")
    assert cached.equals(on_gpu)
    assert [store.name.split("-")[1] for store in tmp_path.glob("other/v1/embeddings/*/images-*")] == ["float16"]
