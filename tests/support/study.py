"""A sweep of image files with light encoders, for tests in which things go wrong."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.support.synthetic import make_labels, write_images, write_sweep

EXPERIMENTS = {"main": {"geometry": ["euclidean", "spherical", "hyperbolic"], "weighting": ["uniform", "sample"]}}


def write_study(folder, *, models=1, concepts=5, options=None, **keys):
    """Write a sweep with its images and its plug-in, and return the number of images."""
    names = write_images(folder, make_labels(attrs=concepts, objs=concepts))
    shutil.copy(Path(__file__).with_name("witness.py"), folder)
    entries = {}
    for seed in range(models):
        np.savetxt(folder / f"gains{seed}.txt", np.random.default_rng(seed).uniform(0.5, 2, 48))
        entries[f"m{seed}"] = {
            "encoder": "witness:Witness",
            "options": {"gains": f"gains{seed}.txt", **(options or {})},
            "unhashed": ["notes"],
        }
    write_sweep(folder, **{"models": entries, "experiments": EXPERIMENTS} | keys)
    return len(names)


def witnessed(notes):
    """What each encoder that has worked said of itself."""
    return [json.loads(path.read_text()) for path in notes.glob("*.json")]
