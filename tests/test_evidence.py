"""The scripts that make the evidence of a reproduction, and the file that holds it."""

import re
import sys

import numpy as np
import pytest

from benchmarks import chosen_on_val
from tasks.datasets.labels import SPLITS
from tests.support.command import metrics_of
from tests.support.synthetic import make_labels, write_sweep


@pytest.mark.usefixtures("in_process", "orch")
def test_cells_are_chosen_without_the_test_images_and_only_those_are_tested(tmp_path, stored, monkeypatch, capsys):
    experiment = {"whitening": ["none", "paper"], "feasibility": ["none", "primitives"], "methods": ["gls_pair", "knn"]}
    monkeypatch.setattr(sys, "argv", ["chosen_on_val", str(write_sweep(tmp_path, experiments={"main": experiment}))])

    def run():
        chosen_on_val.main()
        on_val, tested = capsys.readouterr().out.split("The best on val comes first.")
        return on_val, re.findall(r"(?m)^(.*) (\w+): ([\d.]+) on val; (.*)", tested)

    on_val, tested = run()
    for _, method, value, _ in tested:
        candidates = list(map(float, re.findall(rf"{method}: auc_exact ([\d.]+) on val", on_val)))
        assert len(candidates) == 4 and float(value) == pytest.approx(max(candidates), abs=0.06)
    assert metrics_of(tmp_path).select("cell", "method").n_unique() == len(tested) == 2

    is_tested = (make_labels().splits == SPLITS.index("test"))[::-1]
    stored["image_embeddings"][is_tested] += np.random.default_rng(0).normal(size=(is_tested.sum(), 10))
    np.savez(tmp_path / "mine.npz", **stored)
    on_val_again, tested_again = run()
    assert on_val_again == on_val and [row[:3] for row in tested_again] == [row[:3] for row in tested]
    assert tested_again != tested
