"""Why torch cannot use a card, and the command that mends it."""

import pytest
import torch

from tasks.hardware import cards
from tasks.hardware.cards import PUBLISHED_BUILDS, TORCH_RELEASE, explain, find_cards
from tasks.hardware.devices import gpu_problem
from tests.support.nvidia import install_nvidia_smi
from tests.support.pretend_gpu import pretend_gpu

CUDA_13, CUDA_12 = PUBLISHED_BUILDS
A100, V100, K80, BLACKWELL = ("A100", "8.0"), ("Tesla V100", "7.0"), ("Tesla K80", "3.7"), ("RTX 5090", "12.0")
PIP = "pip install torch==2.14.1+{0} torchvision==0.29.1+{0} --index-url https://download.pytorch.org/whl/{0}"


@pytest.mark.parametrize(
    ("driver", "found", "installed", "words"),
    [
        ("535.183.01", [A100], CUDA_13, ["has driver 535.183.01", "needs 580 or later", PIP.format("cu126")]),
        ("580.65.06", [A100, V100], CUDA_13, ["V100 has compute capability 7.0", "7.5 to 12.0", PIP.format("cu126")]),
        ("580.65.06", [BLACKWELL], CUDA_12, ["compute capability 12.0", PIP.format("cu130")]),
        ("580.65.06", [A100], None, ["built for CPUs alone", PIP.format("cu130")]),
        ("570.86.10", [BLACKWELL], CUDA_13, ["Update the driver to 580"]),
        ("470.57.02", [A100], CUDA_13, ["Update the driver to 525"]),
        ("515.65.01", [V100], CUDA_13, ["Update the driver to 525", PIP.format("cu126")]),
        ("535.183.01", [K80], CUDA_13, ["No build of torch"]),
        ("580.65.06", [V100, BLACKWELL], CUDA_13, ["hide the odd one"]),
        ("580.65.06", [A100], CUDA_13, ["'CUDA error: busy'", "holds it exclusively"]),
    ],
)
def test_the_cause_and_the_remedy(tmp_path, monkeypatch, driver, found, installed, words):
    install_nvidia_smi(tmp_path, monkeypatch, driver, found)
    said = explain(find_cards(), installed, "CUDA error: busy")
    assert [part for part in words if part not in said] == []


def test_a_driver_that_was_updated_under_a_running_machine(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, failure="Failed to initialize NVML: Driver/library version mismatch")
    assert "restart the machine" in explain(find_cards(), CUDA_13, "")


def test_a_card_without_a_driver_is_found_on_the_bus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cards, "_PCI_DEVICES", tmp_path)
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x040300\n")  # a card's sound output
    assert not find_cards()
    (device / "class").write_text("0x030200\n")
    assert "Install NVIDIA's driver" in find_cards().fault


@pytest.mark.parametrize(("visible", "names"), [("", []), ("1", ["Tesla V100"]), ("GPU-0a", ["A100"])])
def test_hidden_cards_do_not_count(tmp_path, monkeypatch, visible, names):
    install_nvidia_smi(tmp_path, monkeypatch, cards=[A100, V100])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.name for card in find_cards().found] == names


@pytest.mark.skipif(not torch.__version__.startswith(TORCH_RELEASE), reason="another release of torch is installed")
def test_the_table_of_builds_is_torchs_own():
    for build in PUBLISHED_BUILDS:
        listed = torch.cuda.PYTORCH_RELEASES_CODE_CC[build.cuda]["x86_64"]
        assert (build.oldest, build.newest) == (divmod(min(listed), 10), divmod(max(listed), 10))


def test_an_old_card_is_found_by_its_first_operation(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, cards=[V100])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pretend_gpu():
        assert gpu_problem() is None
    with pretend_gpu(capability=(7, 0)):
        assert torch.cuda.is_available() and PIP.format("cu126") in gpu_problem()
