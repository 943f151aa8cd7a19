"""Every cache key is fixed before any work, and no vector depends on how long anything took."""

import numpy as np
import pytest

from orchestrator.commands.session import Session
from orchestrator.ray_options import RayOptions
from tests.support.command import record_of
from tests.support.synthetic import make_labels, write_images, write_sweep

# Its vectors show, in their last digits, which other images were in their batch.
UNSTEADY = """
import random
import time


class Unsteady:
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device, pauses):
        self.random = random.Random(open(pauses + "/seed").read())

    def encode_images(self, pixels):
        time.sleep(self.random.choice([0, 0, 0.3]))
        return pixels.flatten(1) + 1e-4 * pixels.mean()
"""


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.slow
def test_every_result_is_cached_under_the_key_that_the_plan_gave_it(
    orch, tmp_path, monkeypatch, tiny_talk2dino, tiny_meru, on_gpu
):
    def prepare(*arguments, prepare=Session.prepare, **options):
        preflight = prepare(*arguments, **options)
        for subject, units in preflight.units.items():
            planned.update(preflight.sources[subject].result_key(u.cell, e) for u in units for e in u.evaluations)
        return preflight

    planned = set()
    monkeypatch.setattr(Session, "prepare", prepare)
    monkeypatch.setattr(RayOptions, "expects_gpus", lambda options: on_gpu)  # and then no GPU turns up
    write_images(tmp_path, make_labels(attrs=3, objs=3))
    orch("sweep", write_sweep(tmp_path, models={"talk": tiny_talk2dino, "meru": tiny_meru})).succeeded()
    cached = {path.parent.name + path.stem for path in tmp_path.glob("cache/v1/results/*/*")}
    assert cached == {key[:32] for key in planned} and len(cached) > 2
    assert {each["precision"] for each in record_of(tmp_path)["weights"]} == {"float16" if on_gpu else "float32"}


@pytest.mark.slow
def test_the_vectors_are_the_same_however_long_each_batch_takes(orch, tmp_path, shared_ray):
    (tmp_path / "unsteady.py").write_text(UNSTEADY)
    (pauses := tmp_path / "pauses").mkdir()
    write_images(tmp_path, make_labels(attrs=6, objs=6))
    model = {"encoder": "unsteady:Unsteady", "options": {"pauses": str(pauses)}, "unhashed": ["pauses"]}
    write_sweep(tmp_path, models={"m": model})
    found = []
    for seed in "01":
        (pauses / "seed").write_text(seed)
        orch("embed", "sweep.yaml", "--output", seed, "--cache", f"cache{seed}").succeeded()
        with np.load(tmp_path / seed / "toy/m.npz") as arrays:
            found.append(arrays["image_embeddings"])
    np.testing.assert_array_equal(*found)
