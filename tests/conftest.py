import os

# Before anything imports Ray: keep it on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Tests share the cores and have small tensors, so more threads would only wait, and one that waits must not spin.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

import secrets
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from orchestrator.execution.startup import embedded_ray
from orchestrator.ray_options import is_ray_running
from tests.support.command import Outcome, orch_here
from tests.support.hub import serving_hub
from tests.support.server import serving
from tests.support.synthetic import make_embeddings, make_labels, stored_arrays, write_table

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
_ray = ExitStack()


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """A home of the tests' own. Its stub file keeps any Ray from probing cloud metadata addresses."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # If the token were missing, or readable by others, Ray would say so in whichever test starts it first.
    (home / ".ray").mkdir(mode=0o700)
    (home / ".ray/auth_token").touch(mode=0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("HOME", str(home))
        patch.setenv("COLUMNS", "80")
        for name in ("RAY_ADDRESS", "ORCH_DATA", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield home


@pytest.fixture(autouse=True)
def scratch_cache(request, scratch_home, tmp_path, monkeypatch):
    """Give the test a cache of its own. The shared Ray starts first, so that it inherits nothing of this test."""
    if "shared_ray" in request.fixturenames and not is_ray_running():
        _ray.enter_context(embedded_ray(num_cpus=2, object_store_memory=512 << 20, include_dashboard=False))
    monkeypatch.setenv("ORCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def shared_ray():
    """Have a Ray running in this process, as a notebook may, so that even a small sweep uses it."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of the shared Ray together on one worker, so that it starts once. Others go by their file."""
    items.sort(key=lambda item: "shared_ray" not in item.fixturenames)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if "shared_ray" in item.fixturenames else item.path.stem))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    if nextitem is None or "shared_ray" not in nextitem.fixturenames:
        _ray.close()


@pytest.fixture
def orch(tmp_path, monkeypatch, capsys):
    """Run `orch` in this process, from the test's folder."""

    def run(*arguments):
        capsys.readouterr()
        return Outcome(orch_here(*arguments), *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def stored(tmp_path):
    """Write labels.csv and mine.npz, and return the latter's arrays."""
    labels = make_labels()
    arrays = stored_arrays(write_table(tmp_path, labels), *make_embeddings(labels))
    np.savez(tmp_path / "mine.npz", **arrays)
    return arrays


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The folder of a two-layer DINOv2 with two registers and seeded weights."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    config = transformers.Dinov2WithRegistersConfig(
        **sizes, patch_size=14, num_register_tokens=2, initializer_range=0.2
    )
    transformers.Dinov2WithRegistersModel(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The folder of a two-layer open_clip model."""
    from tests.support.checkpoints import write_open_clip

    return write_open_clip(tmp_path_factory.mktemp("open_clip") / "model", quick_gelu=True)


@pytest.fixture(scope="session")
def tiny_meru(tmp_path_factory):
    """The keys of a two-layer hyperbolic model."""
    from tests.support.checkpoints import write_meru

    return {"encoder": "meru", "checkpoint": str(write_meru(tmp_path_factory.mktemp("meru") / "weights.pth"))}


@pytest.fixture(scope="session")
def tiny_talk2dino(tmp_path_factory, tiny_dinov2, tiny_clip):
    """The keys of a Talk2DINO made of the two-layer models."""
    from tests.support.checkpoints import write_projection

    projection = write_projection(tmp_path_factory.mktemp("talk2dino") / "projection.pth")
    return {
        "encoder": "talk2dino",
        "name": str(tiny_dinov2),
        "text_name": str(tiny_clip),
        "projection": str(projection),
    }


@pytest.fixture
def gpu():
    """Return a context in which `cuda` is a device: the real one if there is one, and otherwise a pretend one."""
    import torch

    from tests.support.pretend_gpu import pretend_gpu

    return nullcontext if torch.cuda.is_available() else pretend_gpu


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as running:
        yield running


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Point the Hub's client, here and in child processes, at a local server and at an empty cache with no token."""
    from huggingface_hub import constants

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with serving_hub() as running:
        paths = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in paths.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        yield running


@pytest.fixture(scope="session")
def reference():
    """The folder of reference data and values, which is not part of the project."""
    if not os.environ.get("ORCH_REFERENCE_DIR"):
        pytest.skip("ORCH_REFERENCE_DIR is not set")
    return Path(os.environ["ORCH_REFERENCE_DIR"]).absolute()
