"""A sweep of every task whose names mean something to a terminal, a page, LaTeX or a spreadsheet."""

from dataclasses import replace

import numpy as np

from tests.support.synthetic import make_embeddings, make_labels, stored_arrays, write_images, write_sweep

LABELS = ("<script>", "[red]", "a_b%", "=1+1", "\x1b[2J:smile:", r"\x{$^$}|*é猫*")


def write_awkward_sweep(folder, **keys):
    labels = replace(make_labels(attrs=6, objs=16), attrs=tuple(sorted(LABELS)))
    np.savez(folder / "mine.npz", **stored_arrays(write_images(folder, labels), *make_embeddings(labels, noise=0.7)))
    axes = {"geometry": ["native", "hyperbolic"], "weighting": ["alignment", "uniform"], "whitening": ["none", "paper"]}
    experiments = {
        "main": {"models": list(LABELS[:2]), **axes, "base_point": ["weighted", "unweighted"]},
        "groups": {"task": "robustness"},
        "shape": {"task": "analysis", "geometry": "hyperbolic"},
        "=tuned": {"models": LABELS[3], "whitening": "paper", "strength": {"tune": [0.5, 1]}, "methods": "int_prim"},
    }
    models = {name: {"encoder": "precomputed", "path": "mine.npz"} for name in LABELS}
    datasets = {"<b>$x^$&": {"format": "table", "path": "labels.csv"}}
    return write_sweep(folder, **{"models": models, "datasets": datasets, "experiments": experiments} | keys)
