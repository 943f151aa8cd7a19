"""A plug-in whose vectors depend on every kind of file that one can depend on."""

import numpy as np

from tests.support.synthetic import make_labels, write_images, write_sweep

PLUGIN = """
import os, sys
from pathlib import Path
import numpy as np

sys.path.insert(0, str(Path(__file__).parent / "third-party"))
import tasks_helper, vendored
from package import inner


class Layered:
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device, checkpoint, folder, more, unkeyed):
        import lazy

        self.gains = np.loadtxt(checkpoint) * np.loadtxt(Path(folder, "deep/gains.txt")) * np.loadtxt(more["gains"][0])
        for seed in (tasks_helper.SEED, vendored.SEED, inner.SEED, lazy.SEED):
            self.gains = self.gains * np.random.default_rng(seed).uniform(0.5, 2, 48)
        # No key covers these two, as none covers a library's version.
        self.gains *= np.loadtxt(unkeyed + "gains")
        self.images, self.trap = 0, Path(unkeyed + "trap")

    def encode_images(self, pixels):
        self.images += len(pixels)
        if self.images > 40 and self.trap.exists():
            raise RuntimeError("stopped halfway")
        return pixels.flatten(1).cpu().numpy() * self.gains
"""
HELPERS = ("tasks_helper.py", "third-party/vendored.py", "package/inner.py", "lazy.py")
WEIGHTS = ("last.txt", "saved/deep/gains.txt", "listed.txt")


def rewrite(folder, name, seed):
    """Give one of the plug-in's files other content of the same length."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".py":
        path.write_text(f"SEED = {1000 + seed}\n")
    else:
        np.savetxt(path, np.random.default_rng(seed).uniform(0.1, 2, 48))


def write_layered(folder, concepts=4, **keys):
    """Write a sweep with that plug-in, and return its images' names."""
    (folder / "layered.py").write_text(PLUGIN)
    for seed, name in enumerate([*HELPERS, *WEIGHTS, "unkeyed-gains"]):
        rewrite(folder, name, seed)
    (folder / "saved/config.json").write_text("{}")
    options = {"checkpoint": "last.txt", "folder": str(folder / "saved"), "unkeyed": f"{folder}/unkeyed-"}
    model = {"encoder": "layered:Layered", "options": options | {"more": {"gains": [str(folder / "listed.txt")]}}}
    write_sweep(folder, **{"models": {"m": model}, "experiments": {"main": {"methods": ["int_prim"]}}} | keys)
    return write_images(folder, make_labels(attrs=concepts, objs=concepts))
