"""Finding out whether torch can really compute on a GPU.

`torch.cuda.is_available()` is not enough. It is false, with no reason given, when the driver is too old; and it is
true for a card that torch has no code for, whose first operation then fails.

Run as a program, this module prints the version of torch and the state of each GPU, as JSON.
"""

import json
import re
import warnings

import torch

from tasks.errors import first_line
from tasks.hardware.cards import PUBLISHED_BUILDS, Build, explain, find_cards

# A torch without CUDA raises AssertionError. A check that torch defers until CUDA starts raises DeferredCudaCallError.
_CUDA_FAILURES = (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError)


def gpu_problem(index: int = 0) -> str | None:
    """Try a small computation on a GPU. Return None if it works, and otherwise why it failed and how to fix that."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings would duplicate the explanation below
            torch.ones(2, device=torch.device("cuda", index)).sum().item()
    except _CUDA_FAILURES as error:
        return explain(find_cards(), _installed_build(), first_line(error))
    return None


def _installed_build() -> Build | None:
    if (cuda := torch.version.cuda) is None:
        return None
    # torch lists the cards that it has code for only while it can see one.
    names = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if listed := [(int(major), int(minor)) for major, minor in names]:
        return Build(cuda, min(listed), max(listed))
    return next((build for build in PUBLISHED_BUILDS if build.cuda == cuda), Build(cuda, (0, 0), (99, 0)))


def _describe(index: int) -> tuple[str, str | None]:
    if problem := gpu_problem(index):
        return f"GPU {index}", problem
    known = torch.cuda.get_device_properties(index)
    return f"GPU {index}, {known.name}, {known.total_memory / 2**30:.0f} GiB", None


if __name__ == "__main__":
    count = torch.cuda.device_count() or int(bool(find_cards()))
    print("\n" + json.dumps([torch.__version__, list(map(_describe, range(count)))]))
