"""Each way in which the Hugging Face Hub gives no file has words of its own."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from tasks.checkpoints.hub import hub_file_at
from tasks.errors import WeightsError
from tests.support.checkpoints import embedder_of, identify, spec_of
from tests.support.hub import MEMBER, STRANGER


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [
        ("gated/w.pth", None, "is gated. Accept the terms.*HF_TOKEN.*On a cluster"),
        ("gated/w.pth", STRANGER, "is gated, and this token's account has no access"),
        ("private/w.pth", None, "no such repository, or it is private.*HF_TOKEN.*On a cluster"),
        ("absent/w.pth", MEMBER, "no such repository, or this token's account may not see it"),
        ("private/w.pth", "hf_expired", "rejects this machine's token"),
        ("open/other.pth", None, "has no such file"),
        ("open@v9/w.pth", None, "has no such revision"),
        ("busy/w.pth", None, "it answers 402 Payment Required"),
    ],
)
def test_a_refusal_is_named(tmp_path, hub_server, monkeypatch, address, token, message):
    hub_server.files["w.pth"] = b"weights"
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(WeightsError, match=f"{message}.*set `checkpoint`") as refusal:
        identify(tmp_path, spec_of(tmp_path, encoder="meru", checkpoint=f"hf://lab/{address}"))
    assert "hf_" not in str(refusal.value)
    with pytest.raises(WeightsError, match=message):
        hub_file_at(f"hf://lab/{address}").remote_size()


@pytest.mark.parametrize("repository", ["gated", "private"])
def test_a_token_opens_a_repository(tmp_path, hub_server, monkeypatch, tiny_meru, repository):
    hub_server.files["w.pth"] = Path(tiny_meru["checkpoint"]).read_bytes()
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    found = identify(tmp_path, spec_of(tmp_path, encoder="meru", checkpoint=f"hf://lab/{repository}/w.pth"))
    assert found.identity == identify(tmp_path, spec_of(tmp_path, **tiny_meru)).identity


def test_no_network_is_told_from_being_offline_on_purpose(hub_server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
    hub_server.shutdown()
    hub_server.server_close()
    with pytest.raises(WeightsError, match=f"no connection to {hub_server.url}.*https_proxy"):
        hub_file_at("hf://lab/open/w.pth").get(online=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match="HF_HUB_OFFLINE forbids"):
        hub_file_at("hf://lab/open/w.pth").get(online=True)


def test_a_worker_without_the_heads_token_says_how_to_give_it(tmp_path, hub_server, monkeypatch, tiny_dinov2):
    hub_server.files |= {file.name: file.read_bytes() for file in tiny_dinov2.iterdir()}
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    identify(tmp_path, spec_of(tmp_path, encoder="transformers", name="lab/gated"))
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(
        WeightsError, match=r"model.safetensors of 'lab/gated'.*the repository is gated.*every GPU host"
    ):
        embedder_of(tmp_path, encoder="transformers", name="lab/gated")


def test_a_repository_of_bin_files_is_not_sent_for_conversion(tmp_path, hub_server, monkeypatch, tiny_dinov2):
    torch.save(load_file(tiny_dinov2 / "model.safetensors"), file := tmp_path / "pytorch_model.bin")
    hub_server.files |= {each.name: each.read_bytes() for each in (file, *tiny_dinov2.glob("*.json"))}
    conversions = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda name, **_: conversions.append(name))
    assert embedder_of(tmp_path, encoder="transformers", name="lab/open").profile() and not conversions
