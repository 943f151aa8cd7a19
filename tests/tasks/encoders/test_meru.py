import argparse
import os
import pickle
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tasks.checkpoints.state import read_state
from tasks.checkpoints.torch_file import stored_state
from tasks.errors import WeightsError
from tasks.geometry.spaces import Hyperbolic
from tests.support.checkpoints import embedder_of, identify, spec_of, training_state, write_meru
from tests.support.synthetic import file_of, make_image


def vectors(embedder):
    return embedder.files([file_of(make_image(0))]).vectors[0], embedder.texts(["a wet dog"]).vectors[0]


@pytest.fixture
def state(tiny_meru):
    return read_state(Path(tiny_meru["checkpoint"]))


@pytest.mark.parametrize("name", [f"{kind}_vit_{size}" for kind in ("clip", "meru", "hycoclip") for size in "sb"])
@pytest.mark.slow
def test_the_authors_own_outputs(reference, tmp_path, name):
    folder, file = reference / "checkpoints", tmp_path / "weights.pth"
    torch.save(runpy.run_path(str(folder / "seeded_checkpoint.py"))["checkpoint"](name) | training_state(), file)
    embedder, expected = embedder_of(tmp_path, encoder="meru", checkpoint=file), np.load(folder / "expected.npz")
    file.unlink()
    images = embedder.files([(folder / f"image{n}.png").read_bytes() for n in range(2)])
    for kind, found in (("images", images.vectors), ("texts", embedder.texts(expected["texts"].tolist()).vectors)):
        found = found / np.linalg.norm(found, axis=1, keepdims=True) if name.startswith("clip") else found
        np.testing.assert_allclose(found, expected[f"{name}.{kind}"], atol=1e-4, rtol=0)


def test_the_content_and_not_the_name_tells_the_geometry(tmp_path):
    files = write_meru(tmp_path / "clip.pth"), write_meru(tmp_path / "meru.pth", hyperbolic=False)
    traits = [identify(tmp_path, spec_of(tmp_path, encoder="meru", checkpoint=file)).traits for file in files]
    assert [found.geometry for found in traits] == ["hyperbolic", "spherical"]
    lifted, plain = (embedder_of(tmp_path, encoder="meru", checkpoint=file) for file in files)
    assert (lifted.profile().curvature, plain.profile().curvature) == (pytest.approx(0.3), None)
    for found, features, scale in zip(vectors(lifted), vectors(plain), (0.2, 0.1), strict=True):
        np.testing.assert_allclose(found, Hyperbolic(0.3).exp_origin(scale * torch.tensor(features).double())[1:], 1e-5)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save({"model": state, "options": argparse.Namespace(a=np.ones(2))}, path),
        lambda state, path: torch.save({key: torch.nn.Parameter(value, False) for key, value in state.items()}, path),
        lambda state, path: torch.save({"model": state}, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, path),
    ],
)
def test_other_ways_of_saving(tmp_path, tiny_meru, state, save):
    save(state, tmp_path / "copy")
    found = vectors(embedder_of(tmp_path, encoder="meru", checkpoint="copy"))
    np.testing.assert_allclose(found, vectors(embedder_of(tmp_path, **tiny_meru)), atol=1e-6)


def cut_off(state, path):
    torch.save(state, path)
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda state, path: torch.save(torch.nn.Linear(1, 1), path), "whole pickled model"),
        (lambda state, path: torch.save({"weight": torch.ones(1)}, path), "not a MERU-format checkpoint"),
        (lambda state, path: torch.save({k: v for k, v in state.items() if k != "visual_alpha"}, path), "visual_alpha"),
        (lambda state, path: torch.save({k: v for k, v in state.items() if "_proj.w" not in k}, path), "visual_proj"),
        (lambda state, path: torch.jit.script(torch.nn.Identity()).save(path), "TorchScript"),
        (lambda state, path: path.write_text("<!DOCTYPE html><p>Quota exceeded"), "web page"),
        (lambda state, path: path.touch(), "cannot be read as a torch"),
        (cut_off, "cut off"),
    ],
)
def test_a_file_of_the_wrong_kind(tmp_path, state, save, message):
    save(state, tmp_path / "wrong.pth")
    with pytest.raises(WeightsError, match=f"wrong.pth .*{message}.*set `checkpoint`"):
        embedder_of(tmp_path, encoder="meru", checkpoint="wrong.pth")


def test_a_file_as_published_is_one_that_torch_itself_refuses(tiny_meru, state):
    with pytest.raises(pickle.UnpicklingError, match="GLOBAL"):
        torch.load(tiny_meru["checkpoint"], weights_only=True)
    assert "omegaconf.listconfig.ListConfig" in torch.serialization.get_unsafe_globals_in_checkpoint(
        tiny_meru["checkpoint"]
    )
    stored, others = stored_state(Path(tiny_meru["checkpoint"]))
    assert stored.keys() == state.keys() and all(stored[key].shape == state[key].shape for key in state) and not others


class Calling:
    """An object that an ordinary unpickler rebuilds by calling a function."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [os.system, subprocess.getoutput, exec])
def test_nothing_that_a_file_names_is_run(tmp_path, tiny_meru, state, function, zipped):
    mark = tmp_path / "mark"
    code = f"open({str(mark)!r}, 'w').close()" if function is exec else f"touch {mark}"
    saved = {"model": state, "optimizer": Calling(function, (code,))}
    torch.save(saved, tmp_path / "file.pth", _use_new_zipfile_serialization=zipped)
    found = vectors(embedder_of(tmp_path, encoder="meru", checkpoint="file.pth"))
    np.testing.assert_array_equal(found, vectors(embedder_of(tmp_path, **tiny_meru)))
    assert not mark.exists()
