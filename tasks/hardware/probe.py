"""Testing each device of this machine with torch, and timing a matrix product on it.

This module runs as a subprocess, and prints a `Probe` as JSON. See `tasks.hardware.machine`.
"""

import json
import time
from dataclasses import asdict

import torch

from tasks.errors import first_line
from tasks.hardware.cards import find_cards
from tasks.hardware.devices import gpu_problem
from tasks.hardware.machine import Device, Probe

_SIDES = {"cpu": 1024, "cuda": 4096}  # the size of the square matrices that are timed


def probe() -> Probe:
    """Describe the CPU and every GPU that torch or `nvidia-smi` can see."""
    cards, gpus = find_cards(), []
    for index in range(max(torch.cuda.device_count(), 1 if cards else 0)):
        if problem := gpu_problem(index):
            gpus.append(Device(f"GPU {index}", problem=problem))
        else:
            known, device = torch.cuda.get_device_properties(index), torch.device("cuda", index)
            try:
                rates = [_flops(device, dtype) for dtype in (torch.float32, torch.float16)]
            except RuntimeError as error:
                problem = f"a product fails with {first_line(error)!r}. See with `nvidia-smi` what else uses the card."
                gpus.append(Device(f"GPU {index}", problem=problem))
                continue
            gpus.append(
                Device(f"GPU {index}, {known.name}, {known.total_memory / 2**30:.0f} GiB", rates[0], max(rates))
            )
    rate = _flops(torch.device("cpu"), torch.float32)
    return Probe(str(torch.__version__), Device("CPU", rate, rate), gpus)


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    side = _SIDES[device.type]
    matrix, times = torch.rand(side, side, device=device, dtype=dtype), []
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # a GPU runs asynchronously; reading a value waits for it to finish
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


if __name__ == "__main__":
    print("\n" + json.dumps(asdict(probe())))
