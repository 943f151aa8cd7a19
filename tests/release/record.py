"""Have a release write the files that every later version must open: `python -m tests.release.record NAME`.

Run it once, at the released commit, and commit the new folder NAME beside it. Never edit such a folder afterwards.
The study is made of seeded noise and of tiny models with seeded weights, so its accuracies mean nothing.
"""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import torch
import transformers
from safetensors.torch import load_file, save_file

import orchestrator
from tests.release import interface
from tests.support.checkpoints import TEXT, VISION, write_open_clip, write_projection
from tests.support.command import ORCH, ROOT
from tests.support.synthetic import make_embeddings, make_labels, stored_arrays, write_image, write_sweep, write_table

# Stored files hold the absolute paths that they were made with, so the work is done at a neutral one.
WORK = Path("/tmp/study")
PLUG_INS = '''"""An encoder, a method and a weighting, written against the released plug-in interfaces."""

import numpy as np
import torch


class Colours:
    geometry = "spherical"
    preprocess = {"resize": 8, "crop": 8}

    def __init__(self, device, gains, cells=1):
        self.gains, self.cells = torch.tensor(np.loadtxt(gains), device=device), cells

    def encode_images(self, pixels):
        return torch.nn.functional.adaptive_avg_pool2d(pixels, self.cells).flatten(1) * self.gains

    def encode_texts(self, prompts):
        return np.array([np.random.RandomState(list(prompt.encode())).normal(size=12) for prompt in prompts])


class Nearest:
    def fit(self, primitives):
        assert len(primitives.points) == len(primitives.pairs) == len(primitives.weights)
        assert primitives.tangent("attr").shape == (primitives.shape[0], len(primitives.base))
        assert primitives.present("obj").all() and primitives.geometry
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return -torch.cdist(points, self.means[kind])


class Shrunk(Nearest):
    def __init__(self, share=1.0, power=1):
        self.share, self.power = share, power

    def concept_scores(self, points, kind):
        return -torch.cdist(points, self.share * self.means[kind]) ** self.power

    def state_dict(self):
        return self.means

    def load_state_dict(self, state):
        self.means = state


class SquareRoot:
    def weights(self, points, pairs):
        return torch.bincount(pairs)[pairs] ** -0.5
'''
MODELS = {
    "colours": {"encoder": "mine:Colours", "options": {"gains": "gains.txt", "cells": 2}},
    "stored": {"encoder": "precomputed", "path": "stored.npz", "geometry": "hyperbolic", "curvature": 0.7},
    "dino": {"encoder": "transformers", "name": "./dino", "preprocess": {"squash": True}, "layers": [1]},
    "clip": {"encoder": "open_clip", "name": "./clip"},
    "talk": {"encoder": "talk2dino", "name": "./dino", "text_name": "./clip", "projection": "projection.pth"},
    "given": {"encoder": "scores", "path": "given.npz"},
}
METHODS = {"shrunk": {"plugin": "mine:Shrunk", "options": {"power": 2, "share": {"tune": [0.5, 1.0]}}}}
EXPERIMENTS = {
    "models": {"methods": ["zs_pair", "int_prim"]},
    "main": {"models": "colours", "weighting": "alignment", "world": ["open", "closed"], "top_k": 2},
    "tuned": {"models": "stored", "whitening": "paper", "strength": {"tune": [0.5, 1]}, "methods": "gde_pair"},
    "beyond": {"models": "colours", "methods": "gls_pair", "feasibility": "primitives", "shots": [2], "seeds": 2},
    "texts": {"models": "stored", "source": "texts", "methods": "gde_prim"},
    "own": {"models": "stored", "weighting": "mine:SquareRoot", "methods": "mine:Nearest"},
    "groups": {"task": "robustness", "models": "stored", "base_point": "unweighted"},
    "structure": {"task": "analysis", "models": "stored"},
    "layers": {"models": "dino", "features": "all", "methods": "gls_pair"},
    "fused": {"models": "stored", "methods": "fused_pair"},
    "options": {"models": "stored", "methods": "shrunk"},
    "sample": {"models": "stored", "weighting": "sample", "methods": ["gls_pair", "linear_probe"]},
    "fallback": {"models": "stored", "datasets": "lacking", "methods": "fused_pair"},
}
FITS = {
    "colours": ["experiment=main", "method=gde_pair", "world=open"],
    "dino": ["experiment=models", "model=dino"],
    "tuned": ["experiment=tuned"],
    "groups": ["experiment=groups", "method=gde_prim"],
    "layers": ["experiment=layers"],
    "fused": ["experiment=fused"],
    "options": ["experiment=options"],
    "sample": ["experiment=sample", "method=gls_pair"],
    "fallback": ["experiment=fallback"],
}
TABLES = {"toy": "labels", "lacking": "lacking"}
READ_IMAGES = ("colours", "dino", "layers")


def write_study():
    labels = make_labels(attrs=4, objs=4, most=3)
    names = write_table(WORK, labels, ".jpg")
    for seed, name in enumerate(names):
        write_image(WORK / name, seed, (16, 12))
    np.savez(WORK / "stored.npz", **stored_arrays(names, *make_embeddings(labels, "hyperbolic")))
    table = pl.read_csv(WORK / "labels.csv")
    table.remove(split="train", attr="a3").write_csv(WORK / "lacking.csv")
    pairs = list(product(labels.attrs, labels.objs))
    np.savez(WORK / "given.npz", images=names, pairs=pairs, scores=np.random.RandomState(0).rand(len(names), 16))
    np.savetxt(WORK / "gains.txt", np.linspace(0.5, 2, 12))
    (WORK / "mine.py").write_text(PLUG_INS)

    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4, initializer_range=0.2
    )
    transformers.Dinov2Model(config).save_pretrained(WORK / "dino")
    transformers.BitImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained(WORK / "dino")
    vision = VISION | {"image_size": 8, "patch_size": 4, "width": 8, "head_width": 4, "layers": 1}
    write_open_clip(WORK / "clip", text=TEXT | {"width": 4, "heads": 1, "layers": 1}, vision_cfg=vision)
    state = load_file(file := WORK / "clip/open_clip_model.safetensors")
    # The vectors of the large vocabulary repeat, so that git can compress them.
    state["token_embedding.weight"] = state["token_embedding.weight"][torch.arange(TEXT["vocab_size"]) % 97]
    save_file({name: tensor.half() for name, tensor in state.items()}, file)
    write_projection(WORK / "projection.pth", width=8)
    datasets = {name: {"format": "table", "path": f"{file}.csv"} for name, file in TABLES.items()}
    experiments = {name: {"datasets": "toy", **keys} for name, keys in EXPERIMENTS.items()}
    prompts = {"phrases": {"a0": "a0"}}
    write_sweep(WORK, models=MODELS, datasets=datasets, methods=METHODS, experiments=experiments, prompts=prompts)


def printed_by(*arguments):
    environment = os.environ | {"ORCH_CACHE": str(WORK / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([ORCH, *arguments], cwd=WORK, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout


def write_outputs():
    (expected := WORK / "expected").mkdir()
    printed_by("sweep", "sweep.yaml")
    printed_by("embed", "sweep.yaml", "--output", "embeddings")
    (expected / "report.csv").write_text(
        printed_by("report", "--format", "csv", "--metric", "hm_exact,worst_group_acc")
    )
    run = orchestrator.load_run(results=WORK / "results")
    orchestrator.predictions(run, experiment="tuned").write_csv(expected / "predictions.csv")
    for name, only in FITS.items():
        printed_by("fit", "sweep.yaml", "--output", f"fitted/{name}.safetensors", *(f"--only={each}" for each in only))
        inputs = "images" if name in READ_IMAGES else "stored.npz"
        printed_by("predict", f"fitted/{name}.safetensors", inputs, "--top", "2", "--output", f"expected/{name}.csv")

    stored, table = np.load(WORK / "stored.npz"), pl.read_csv(WORK / "labels.csv")
    vectors, pairs = stored["image_embeddings"][::-1], table.select("attr", "obj").to_numpy()
    train, val = ((table["split"] == split).to_numpy() for split in ("train", "val"))
    classifier = orchestrator.PrimitiveClassifier(whitening="paper")
    classifier.fit(vectors[train], pairs[train], X_val=vectors[val], y_val=pairs[val])
    classifier.save(WORK / "fitted/classifier.safetensors")
    guesses = [row[0]._asdict() for row in classifier.predict_top(stored["image_embeddings"], 1)]
    pl.DataFrame(guesses).write_csv(expected / "classifier.csv")


def write_interface():
    shutil.copytree(ROOT / "sweeps", WORK / "sweeps")
    described = {
        "commands": interface.commands(),
        "python": interface.python_names(),
        "sweep_keys": interface.sweep_keys(),
        "dry_run_keys": list(interface.planned_cells(WORK / "sweep.yaml")[0]),
        "cell_ids": {sweep.name: interface.cell_ids(sweep) for sweep in sorted(WORK.glob("sweeps/*.yaml"))},
    }
    (WORK / "expected/interface.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    WORK.mkdir()
    write_study()
    write_outputs()
    write_interface()
    print(shutil.move(WORK, Path(__file__).with_name(sys.argv[1])))
