"""Embedding only the images that cells read, and running cells before the last image is embedded."""

import json
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.events import Progress
from orchestrator.planning.images_read import Readers, embedding_stages, rows_read
from orchestrator.planning.planner import make_plan
from orchestrator.ray_options import RayOptions
from orchestrator.sweepfile.load import load_sweep
from tasks.encoders.base import Traits
from tasks.errors import NumericalError
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.methods import METHODS
from tests.support.command import embedded_counts, metrics_of, statuses
from tests.support.synthetic import make_embeddings, make_labels, write_image, write_images, write_sweep

LABELS = make_labels(attrs=5, objs=5)
TRAITS = Traits("spherical", has_text=True)
EXPERIMENTS = {
    "every method": {"methods": list(METHODS), "feasibility": ["none", "primitives"], "world": ["open", "closed"]},
    "texts": {"source": "texts", "geometry": ["native", "hyperbolic"], "methods": ["gde_pair", "gde_prim", "int_prim"]},
    "texts with further methods": {"source": "texts", "methods": ["gls_pair", "fused_pair", "knn"]},
    "few shots": {"shots": [1, 2], "seeds": 2, "whitening": ["none", "paper"], "weighting": "alignment"},
    "objects": {"task": "robustness", "methods": ["zs_prim", "int_prim", "gls_pair"]},
    "objects with a given setting": {"task": "robustness", "methods": "knn", "knn_k": 3},
    "analysis": {"task": "analysis"},
}


def units_of(folder, experiment):
    sweep = load_sweep(write_sweep(folder, experiments={"main": experiment}))
    return make_plan(sweep, {("mine", "toy"): TRAITS}).units()["mine", "toy"]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_cell_gives_the_same_results_without_the_vectors_that_it_does_not_read(tmp_path, name):
    embeddings, texts = make_embeddings(LABELS, "spherical")
    for unit in units_of(tmp_path, EXPERIMENTS[name]):
        rows, vectors = rows_read([unit], LABELS, TRAITS), np.full_like(embeddings.vectors, np.nan)
        vectors[rows] = embeddings.vectors[rows]
        whole, part = (
            evaluate_cell(unit.cell.settings, unit.evaluations, given, texts)
            for given in (embeddings, replace(embeddings, vectors=vectors))
        )
        assert [(r.metrics, r.chosen) for r in part] == [(r.metrics, r.chosen) for r in whole], unit.cell.label


def test_a_fit_on_vectors_that_were_not_read_is_an_error_and_no_result(tmp_path):
    embeddings, texts = make_embeddings(LABELS, "spherical")
    embeddings.vectors[LABELS.rows("train")] = np.nan
    (unit,) = units_of(tmp_path, {"methods": "gde_pair"})
    with pytest.raises(NumericalError):
        evaluate_cell(unit.cell.settings, unit.evaluations, embeddings, texts)


@pytest.mark.parametrize(
    ("experiment", "splits"),
    [
        ({"methods": ["zs_pair", "zs_prim"]}, ["val", "test"]),
        ({"methods": "zs_prim", "task": "robustness"}, ["test"]),
        ({"methods": "zs_pair", "feasibility": "primitives"}, ["train", "val", "test"]),
        ({"methods": "gde_pair", "source": "texts"}, ["val", "test"]),
        ({"methods": "int_prim", "task": "robustness"}, ["train", "test"]),
        ({"methods": "int_prim", "task": "robustness", "whitening": "paper", "strength": {"tune": [0, 1]}}, None),
        ({"task": "analysis"}, ["train"]),
    ],
)
def test_which_splits_are_read(tmp_path, experiment, splits):
    expected = sorted(row for split in splits or ["train", "val", "test"] for row in LABELS.rows(split))
    assert rows_read(units_of(tmp_path, experiment), LABELS, TRAITS) == expected


@given(seed=st.integers(0, 1000), count=st.integers(0, 6))
def test_each_lacking_image_is_embedded_once_and_before_the_cells_that_read_it(seed, count):
    random = np.random.default_rng(seed)
    keys, cached = [str(key) for key in random.integers(0, 30, 40)], {str(key) for key in random.integers(0, 30, 8)}
    is_lacking = np.array([key not in cached for key in keys])
    groups = [Readers([number], is_lacking & (random.random(40) < random.random())) for number in range(count)]
    lacking = [{keys[row] for row in np.flatnonzero(group.mask)} - cached for group in groups]
    rows, stages = embedding_stages(groups, keys)
    assert sorted(keys[row] for row in rows) == sorted(set().union(*lacking))
    assert sorted(number for _, numbers in stages for number in numbers) == list(range(count))
    for images, numbers in stages:
        assert all(lacking[number] <= {keys[row] for row in rows[:images]} for number in numbers)


def test_the_store_gives_nan_for_no_key_and_repeats_a_repeated_one(tmp_path):
    (store := EmbeddingStore(tmp_path)).add(["a", "b"], np.array([[1, 2], [3, 4]], np.float32))
    store.flush()
    np.testing.assert_array_equal(store.read(["b", None, "a", "b"]), [[3, 4], [np.nan, np.nan], [1, 2], [3, 4]])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("orchestrator.events.time", clock)
    return clock


def test_the_time_left_forgets_a_slow_hour_and_the_time_taken_does_not(clock):
    with (meter := Progress("m/d", 3000, "images")).working():
        clock.now += 3600
        for status in ("1,500/3,000 images, 2.0/s, 0:12:30 left", "3,000/3,000 images, 1.7 s each, took 1:25:00"):
            for _ in range(75):
                clock.now += 10
                meter.advance(20)
            assert meter.status() == status


def test_waiting_for_embeddings_is_no_time_of_the_cells(clock):
    meter = Progress("Cells", 4, "cells")
    for status in ("2/4 cells, 3.0 s each, 0:00:06 left", "4/4 cells, 3.0 s each, took 0:00:12"):
        clock.now += 3600
        with meter.working():
            with meter.working():  # two subjects' cells run at once
                clock.now += 2
            clock.now += 4
            meter.advance(2)
        clock.now += 60
        assert meter.status() == status


ENCODER = """
import os
import time
import zlib
from pathlib import Path

import numpy as np

class Gated:
    "After `free` images, it waits for as long as the folder `gate` holds the file `shut`."

    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device, gate, free):
        self.gate, self.free = Path(gate), free

    def encode_images(self, pixels):
        self.free -= len(pixels)
        while self.free < 0 and (self.gate / "shut").exists():
            time.sleep(0.05)
        return pixels.flatten(1) + float(os.getenv("SHIFT", 0))

    def encode_texts(self, prompts):
        return np.array([np.random.default_rng(zlib.crc32(text.encode())).normal(size=48) for text in prompts])
"""


@pytest.fixture
def study(tmp_path):
    """Write a sweep with a zero-shot cell and a fitted one. Return its labels, and its images' names."""
    labels = make_labels(attrs=4, objs=4, most=30)
    (tmp_path / "gate").mkdir()
    (tmp_path / "gated.py").write_text(ENCODER)
    free = len(labels.pairs) - len(labels.rows("train")) + 64  # requests overlap, and loading embeds a test image
    model = {"encoder": "gated:Gated", "options": {"gate": str(tmp_path / "gate"), "free": free}, "unhashed": ["gate"]}
    write_sweep(tmp_path, models={"m": model}, experiments={"main": {"methods": ["zs_pair", "gde_pair"]}})
    return labels, write_images(tmp_path, labels)


@pytest.mark.slow
def test_a_zero_shot_sweep_embeds_no_training_image_and_says_so(orch, tmp_path, study):
    training = len(study[0].rows("train"))
    others = len(study[0].pairs) - training
    done = orch("sweep", "sweep.yaml", "--only", "method=zs_pair").succeeded()
    assert f"{others} images" in done.out and f"{training} unused images" in done.out
    assert embedded_counts(tmp_path) == [others] and not done.err
    orch("sweep", "sweep.yaml").succeeded()
    assert (statuses(tmp_path), embedded_counts(tmp_path)) == (["cached", "computed"], [training])


@pytest.mark.slow
@pytest.mark.parametrize(("options", "times"), [((), 1), (("--force",), 2)])
def test_the_images_announced_for_two_datasets_that_share_them_are_those_embedded(
    orch, tmp_path, study, options, times
):
    datasets = "datasets.twin={format: table, path: labels.csv}"
    done = orch("sweep", "sweep.yaml", "--set", datasets, *options).succeeded()
    images = times * len(study[0].pairs)
    assert sum(embedded_counts(tmp_path)) == images and f"embed {images} images" in done.out


@pytest.mark.slow
def test_force_notices_a_changed_model_though_its_cells_read_no_cached_image(orch, tmp_path, study, monkeypatch):
    orch("sweep", "sweep.yaml", "--only", "method=zs_pair").succeeded()
    monkeypatch.setenv("SHIFT", "3")  # no key covers this, as none covers a library's version
    unforced = orch("sweep", "sweep.yaml", "--results", "other")
    assert unforced.status == 1 and "--force" in unforced.err
    analysis = ("--set", "experiments.main={task: analysis}", "--results", "other")
    forced = orch("sweep", "sweep.yaml", *analysis, "--force").succeeded()
    assert "gives other vectors than the cache holds" in forced.out
    orch("sweep", "sweep.yaml").succeeded()
    warm = metrics_of(tmp_path)
    orch("sweep", "sweep.yaml", "--cache", "cold").succeeded()
    assert_frame_equal(warm, metrics_of(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("on_a_gpu", [("embed", "--output", "vectors"), ("sweep", "--only", "method=gde_pair")])
def test_an_early_result_of_a_cpu_does_not_outweigh_all_the_vectors_of_a_gpu(orch, tmp_path, study, on_a_gpu):
    orch("sweep", "sweep.yaml", "--only", "method=zs_pair").succeeded()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RayOptions, "expects_gpus", lambda options: True)
        orch(on_a_gpu[0], "sweep.yaml", *on_a_gpu[1:]).succeeded()
    for only in (("--only", "method=zs_pair"), ()):
        orch("sweep", "sweep.yaml", *only).succeeded()
        assert not any(embedded_counts(tmp_path))
        assert ("gde_pair" in metrics_of(tmp_path)["method"]) == (on_a_gpu[0] == "sweep" or not only)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_a_cell_is_saved_while_the_encoder_still_holds_every_core(orch, tmp_path, study):
    seen, stop = [], threading.Event()

    def open_the_gate_after_the_first_result(record=tmp_path / "results/test/run.json"):
        for _ in range(2400):
            if record.exists() and "computed" in (
                found := [c["status"] for c in json.loads(record.read_text())["cells"]]
            ):
                seen.extend(found)
                break
            if stop.wait(0.05):
                break
        (tmp_path / "gate/shut").unlink()

    (tmp_path / "gate/shut").touch()
    (watcher := threading.Thread(target=open_the_gate_after_the_first_result)).start()
    try:
        done = orch("sweep", "sweep.yaml").succeeded()
    finally:
        stop.set()
        watcher.join()
    assert seen == ["computed", "pending"] and statuses(tmp_path) == ["computed", "computed"]
    early = metrics_of(tmp_path)
    value = early.filter(method="zs_pair", metric="hm_exact")["value"].item()
    assert f"zs_pair has hm_exact {value:.2f} in the open world" in done.out
    orch("sweep", "sweep.yaml", "--force").succeeded()
    assert_frame_equal(metrics_of(tmp_path), early)


@pytest.mark.slow
def test_a_bad_training_image_spares_the_cells_that_do_not_read_it(orch, tmp_path, study):
    last = tmp_path / study[1][study[0].rows("train")[-1]]
    write_image(whole := tmp_path / "whole.jpg", 0)
    whole.write_bytes(whole.read_bytes().replace(b"\xff\xc4", b"\xff\xc4\x00\x04\xff\xff\xff\xc4", 1))
    shutil.move(whole, last)
    done = orch("sweep", "sweep.yaml")
    assert done.status == 1 and "is unreadable" in done.err and statuses(tmp_path) == ["computed", "failed"]
