"""Finding a machine's cores and NVIDIA cards without importing torch, and explaining why torch cannot use a card."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Capability = tuple[int, int]  # a card's generation, which NVIDIA calls its compute capability: (7, 0) is a V100

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_CARD_ROW = re.compile(r"(?m)^(\d+), (\S+), (\S+), (\d+)\.(\d+), (.*)")
_ANSWER_SECONDS, _PROBE_SECONDS = 20, 180  # within which `nvidia-smi`, and torch, must answer
_LEAST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # the oldest usable driver for each major version of CUDA
# The release that `PUBLISHED_BUILDS` describes, and the torchvision that goes with it.
TORCH_RELEASE, _TORCHVISION_RELEASE = "2.14.1", "0.29.1"


def usable_cores() -> int:
    """Return the number of cores in this process's affinity, which `taskset`, Slurm and cpusets restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Card(NamedTuple):
    """An NVIDIA card as its driver describes it."""

    name: str
    driver: str
    capability: Capability


@dataclass(frozen=True)
class Cards:
    """The cards that are visible to this process, or the `fault` that keeps the driver from listing them."""

    found: Sequence[Card] = ()
    fault: str | None = None

    def __bool__(self) -> bool:
        return bool(self.found or self.fault)


@dataclass(frozen=True)
class Build:
    """A build of torch: its CUDA version, and the oldest and newest compute capabilities that it has code for."""

    cuda: str
    oldest: Capability
    newest: Capability

    @property
    def least_driver(self) -> int:
        return _LEAST_DRIVERS.get(self.cuda.partition(".")[0], 0)

    def suits_driver(self, card: Card) -> bool:
        return int(card.driver.partition(".")[0]) >= self.least_driver

    def suits_card(self, card: Card) -> bool:
        return self.oldest <= card.capability and card.capability[0] <= self.newest[0]

    def pip_line(self) -> str:
        """Return the command that installs this build into the running Python."""
        tag = "cu" + self.cuda.replace(".", "")
        packages = f"torch=={TORCH_RELEASE}+{tag} torchvision=={_TORCHVISION_RELEASE}+{tag}"
        return f"{shlex.quote(sys.executable)} -m pip install {packages} --index-url https://download.pytorch.org/whl/{tag}"


PUBLISHED_BUILDS = (Build("13.0", (7, 5), (12, 0)), Build("12.6", (5, 0), (9, 0)))


def find_cards() -> Cards:
    """Ask `nvidia-smi` for the cards that `CUDA_VISIBLE_DEVICES` leaves visible."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return Cards()
    if shutil.which("nvidia-smi") is None:
        fault = "there is an NVIDIA card, but no `nvidia-smi`. Install NVIDIA's driver, or give the container the GPU"
        return Cards(fault=fault if _has_pci_card() else None)
    command = ["nvidia-smi", "--query-gpu=index,uuid,driver_version,compute_cap,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Cards(fault=f"`nvidia-smi` does not answer ({error}). The driver may need a restart of the machine")
    if done.returncode == 0:
        wanted, found = [name.strip() for name in (chosen or "").split(",")], []
        for index, uuid, driver, major, minor, name in _CARD_ROW.findall(done.stdout):
            if any(each == index or uuid.startswith(each) or each.startswith("MIG-") for each in wanted):
                found.append(Card(name, driver, (int(major), int(minor))))
        return Cards(found)
    said = " ".join((done.stdout + done.stderr).split())[:200]
    if "compute_cap" in said:  # only drivers before 510 lack that field
        return Cards(fault=f"NVIDIA's driver is too old. Update the driver to {_LEAST_DRIVERS['12']} or later")
    if "mismatch" in said:
        return Cards(fault=f"`nvidia-smi` says {said!r}. The driver was updated, so restart the machine")
    return Cards(fault=f"`nvidia-smi` says {said!r}. Mend NVIDIA's driver" if _has_pci_card() else None)


def explain(cards: Cards, installed: Build | None, error: str) -> str:
    """Return a message that says why torch fails with `error` on these cards, and how to fix that.

    `installed` is the installed build of torch, or None if torch was built without CUDA.
    """
    if cards.fault:
        return f"{cards.fault}."
    if not cards.found:
        return f"torch says {error!r}, and `nvidia-smi` shows no card."
    for card in cards.found:
        if installed is None:
            cause = f"this torch was built for CPUs alone, so it cannot use the {card.name}"
        elif not installed.suits_card(card):
            has, low, high = ("{}.{}".format(*each) for each in (card.capability, installed.oldest, installed.newest))
            cause = f"the {card.name} has compute capability {has}, and this torch has code for {low} to {high}"
        elif not installed.suits_driver(card):
            needs = f"this torch's CUDA {installed.cuda} needs {installed.least_driver} or later"
            cause = f"the {card.name} has driver {card.driver}, and {needs}"
        else:
            continue
        return f"{cause}. {_remedy(cards.found)}"
    return (
        f"torch says {error!r}, although the driver and the {cards.found[0].name} suit it. "
        "See with `nvidia-smi` whether another program fills the card or holds it exclusively."
    )


def _remedy(cards: Sequence[Card]) -> str:
    fitting = [build for build in PUBLISHED_BUILDS if all(map(build.suits_card, cards))]
    if not fitting:
        return f"No build of torch {TORCH_RELEASE} suits every card here; hide the odd one with CUDA_VISIBLE_DEVICES."
    if usable := [build for build in fitting if all(map(build.suits_driver, cards))]:
        return f"To mend it, run:\n  {usable[0].pip_line()}"
    return f"Update the driver to {fitting[0].least_driver} or later, and then run:\n  {fitting[0].pip_line()}"


def _has_pci_card() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


class Probe(NamedTuple):
    """The version of `torch` and the `gpus` that it finds, or else the `problem` that keeps torch from running.

    `gpus` maps each GPU's name to why torch cannot use it and how to fix that, or to None if it works.
    """

    torch: str = "unknown"
    gpus: Mapping[str, str | None] = {}
    problem: str | None = None


def probe_machine() -> Probe:
    """Run `tasks.hardware.devices` in a subprocess, and return what it finds."""
    command = [sys.executable, "-P", "-m", "tasks.hardware.devices"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Probe(problem=f"torch did not answer in {_PROBE_SECONDS} s. A GPU may be stuck.")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        return Probe(problem=f"torch does not run ({last}). Install it again.")
    return Probe(*json.loads(done.stdout.splitlines()[-1]))
