"""The cache answers only for what it was computed from."""

import csv
import os
import random
import shutil
import uuid

import numpy as np
import pytest
import torch
import yaml
from polars.testing import assert_frame_equal

from orchestrator.cache.store import Cache
from orchestrator.commands.session import Session
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sweepfile.load import load_sweep
from tasks.encoders.base import Lookup
from tasks.migration import identity_as_fitted
from tests.support.command import metrics_of
from tests.support.layered import HELPERS, WEIGHTS, rewrite, write_layered
from tests.support.synthetic import write_image, write_sweep


def assert_as_from_a_cold_cache(orch, folder):
    orch("sweep", "sweep.yaml").succeeded()
    cold = folder / f"cold-{uuid.uuid4().hex}"
    orch("sweep", "sweep.yaml", "--cache", cold / "cache", "--results", cold / "results").succeeded()
    assert_frame_equal(metrics_of(folder), metrics_of(cold), check_exact=True)


def identify(folder):
    cache, (spec,) = Cache(folder / "cache"), load_sweep(folder / "sweep.yaml").models.values()
    return spec, spec.identify(Lookup(cache.file_digest, cache.downloads, online=False))


def test_every_file_that_a_plug_in_reads_is_part_of_its_identity(tmp_path):
    write_layered(tmp_path)
    before = identify(tmp_path)[1].identity["files"]
    (tmp_path / "unrelated.py").write_text("print()\n")
    for name in (*HELPERS, *WEIGHTS):
        rewrite(tmp_path, name, 99)
    after = identify(tmp_path)[1].identity["files"]
    assert before.keys() == after.keys() and sum(before[name] != after[name] for name in before) == 7
    assert len(before) == 9  # with the plug-in itself and config.json


@pytest.mark.slow
def test_a_saved_folder_may_be_relative_and_may_move(orch, tmp_path):
    write_layered(tmp_path)
    orch("sweep", "sweep.yaml", "--set", "models.m.options.folder=./saved").succeeded()
    (tmp_path / "saved").rename(tmp_path / "moved")
    assert "1 cached" in orch("sweep", "sweep.yaml", "--set", "models.m.options.folder=./moved").succeeded().out


@pytest.mark.parametrize("name", ["last.txt", "third-party/vendored.py", "images/3.png"])
@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_a_file_that_is_overwritten_while_ray_starts_is_not_cached_as_the_old(orch, tmp_path, monkeypatch, name):
    write_layered(tmp_path)
    original = (tmp_path / name).read_bytes()
    with monkeypatch.context() as patch:
        overwrite = write_image if name.endswith("png") else lambda path, seed: rewrite(tmp_path, path, seed)
        patch.setattr(Session, "start", lambda _: overwrite(tmp_path / name, 999))
        done = orch("sweep", "sweep.yaml")
    assert done.status == 1 and f"{name} changed" in done.err and "during the run" in done.err
    (tmp_path / name).write_bytes(original)
    assert_as_from_a_cold_cache(orch, tmp_path)


@pytest.mark.parametrize("is_whole", [True, False])
def test_stored_embeddings_that_are_overwritten_after_their_hashing_fail(orch, tmp_path, stored, monkeypatch, is_whole):
    def overwrite_and_go_on(*arguments, backend=Session.backend):
        np.savez("mine.npz", **stored | {"image_embeddings": stored["image_embeddings"][::-1]})
        if not is_whole:
            os.truncate("mine.npz", 100)
        return backend(*arguments)

    monkeypatch.setattr(Session, "backend", overwrite_and_go_on)
    done = orch("sweep", write_sweep(tmp_path))
    assert done.status == 1 and "mine.npz changed during the run" in done.err


def test_a_models_folder_is_checked_when_loaded_and_may_change_afterwards(tmp_path, tiny_dinov2):
    from tasks.errors import WeightsError

    file = shutil.copytree(tiny_dinov2, tmp_path / "dino") / "model.safetensors"
    write_sweep(tmp_path, models={"m": {"encoder": "transformers", "name": "./dino"}})
    (spec, weights), cpu = identify(tmp_path), torch.device("cpu")
    tower = spec.load(weights, cpu).tower
    before = [parameter.detach().clone() for parameter in tower.parameters()]
    with file.open("r+b") as opened:
        opened.seek(half := file.stat().st_size // 2)
        opened.write(bytes(half))
    assert all(map(torch.equal, before, tower.parameters()))
    with pytest.raises(WeightsError, match="changed during the run"):
        spec.load(weights, cpu)


def test_a_plug_in_may_append_to_a_file_that_it_is_given(orch, tmp_path):
    write_layered(tmp_path)
    logging = "self.images += 1\n        with open(self.trap.with_name('listed.txt'), 'a') as log: print('#', file=log)"
    (plugin := tmp_path / "layered.py").write_text(plugin.read_text().replace("self.images += len(pixels)", logging))
    assert "1 computed" in orch("sweep", "sweep.yaml").succeeded().out


def test_words_and_unhashed_folders_reach_a_plug_in_as_typed(tmp_path):
    write_layered(tmp_path)
    (tmp_path / "typed.py").write_text(
        "class Typed:\n def __init__(self, device, **o): self.o = o\n encode_images = 1\n"
    )
    options = {"arch": "saved", "cache_dir": "./saved", "path": "./saved"}
    write_sweep(tmp_path, models={"m": {"encoder": "typed:Typed", "options": options}})
    spec, weights = identify(tmp_path)
    assert spec.load(weights, torch.device("cpu"))._instance.o == options | {"path": str(tmp_path / "saved")}
    # What commit 590359f hashed, and so what its fitted files name.
    digest = weights.digests["code/typed.py"]
    fitted = {"is_hashed_in_part": True, "spec": spec.definition(), "revision": f"typed.py sha256:{digest}"}
    then = identity_as_fitted(fitted, weights.identity, spec.options)
    assert then == {"files": {"code/typed.py": digest}, "options": options} != weights.identity


def test_what_the_key_cannot_cover_is_warned_of(orch, tmp_path):
    write_layered(tmp_path)
    (tmp_path / "hidden.py").write_text("")
    sly = "import lazy; __import__('hid' + 'den'); Path(folder, 'log').write_text('loaded')"
    (plugin := tmp_path / "layered.py").write_text(plugin.read_text().replace("import lazy", sly))
    said = orch("sweep", "sweep.yaml").succeeded().err
    assert "hidden.py in a way that could not be foreseen" in said and "`unhashed: [folder]`" in said


@pytest.mark.slow
def test_an_interrupted_force_never_mixes_old_and_new_vectors(orch, tmp_path):
    write_layered(tmp_path, concepts=6, experiments={"main": {"geometry": ["euclidean", "spherical"]}})
    orch("sweep", "sweep.yaml").succeeded()
    rewrite(tmp_path, "unkeyed-gains", 99)
    (trap := tmp_path / "unkeyed-trap").touch()
    done = orch("sweep", "sweep.yaml", "--force", "--only", "geometry=spherical")
    assert done.status == 1 and "stopped halfway" in done.err
    trap.unlink()
    assert_as_from_a_cold_cache(orch, tmp_path)


@pytest.mark.slow
def test_a_force_that_finds_the_same_vectors_keeps_the_rest_of_the_cache(orch, tmp_path):
    write_layered(tmp_path, experiments={"main": {"geometry": ["euclidean", "spherical"]}})
    orch("sweep", "sweep.yaml").succeeded()
    orch("sweep", "sweep.yaml", "--force", "--only", "geometry=spherical").succeeded()
    assert "2 cached" in orch("sweep", "sweep.yaml").succeeded().out


class Researcher:
    """Does what a user does between two whole runs, at random."""

    def __init__(self, orch, folder, monkeypatch, seed):
        self.orch, self.folder, self.monkeypatch, self.random = orch, folder, monkeypatch, random.Random(seed)
        experiment = {"geometry": ["euclidean", "spherical"], "shots": [2, "all"], "seeds": 2, "methods": ["int_prim"]}
        self.images = write_layered(folder, experiments={"main": experiment})

    def relabel(self):
        header, *rows = csv.reader((table := self.folder / "labels.csv").read_text().splitlines())
        first, second = self.random.sample(rows, 2)
        first[1:], second[1:] = second[1:], first[1:]
        table.write_text("".join(",".join(row) + "\n" for row in (header, *rows)))

    def replace_image(self):
        write_image(self.folder / self.random.choice(self.images), self.random.randrange(1000, 2000))

    def retrain(self):
        rewrite(self.folder, self.random.choice(WEIGHTS), self.random.randrange(20, 23))

    def edit_code(self):
        rewrite(self.folder, self.random.choice(HELPERS), self.random.randrange(20, 23))

    def edit_sweep(self):
        sweep = yaml.safe_load((path := self.folder / "sweep.yaml").read_text())
        key, values = self.random.choice([("top_k", [1, 3]), ("weighting", ["uniform", "sample"]), ("seeds", [2, 3])])
        sweep["experiments"]["main"][key] = self.random.choice(values)
        sweep["models"]["m"]["preprocess"] = {"squash": self.random.random() < 0.3}
        path.write_text(yaml.safe_dump(sweep))

    def run_narrowed(self):
        only = self.random.choice(["seed=0", "geometry=spherical", "shots=2"])
        self.orch("sweep", "sweep.yaml", "--only", only).succeeded()

    def interrupt_after_a_cell(self):
        def finish_and_stop(*arguments):
            finish(*arguments)
            raise KeyboardInterrupt

        finish = WorkTracker.finish
        with self.monkeypatch.context() as patch:
            patch.setattr(WorkTracker, "finish", finish_and_stop)
            assert self.orch("sweep", "sweep.yaml", "--force").status == 130

    def force_after_an_upgrade_and_stop_halfway(self):
        self.orch("sweep", "sweep.yaml", "--only", "seed=1").succeeded()
        rewrite(self.folder, "unkeyed-gains", self.random.randrange(20, 1000))
        (trap := self.folder / "unkeyed-trap").touch()
        assert self.orch("sweep", "sweep.yaml", "--force").status == 1
        trap.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_in_the_numbers_of_a_cold_cache(orch, tmp_path, monkeypatch, seed):
    user = Researcher(orch, tmp_path, monkeypatch, seed)
    steps = [user.relabel, user.replace_image, user.retrain, user.edit_code, user.edit_sweep, user.edit_sweep]
    steps += [user.run_narrowed, user.run_narrowed, user.interrupt_after_a_cell]
    steps.append(user.force_after_an_upgrade_and_stop_halfway)
    user.random.shuffle(steps)
    orch("sweep", "sweep.yaml").succeeded()
    for number, step in enumerate(steps, start=1):
        step()
        if number % 5 == 0:
            assert_as_from_a_cold_cache(orch, tmp_path)
            orch("report").succeeded()
