"""The scripts that make the evidence of a reproduction, and the file that holds it."""

import re
import shutil
import sys

import numpy as np
import polars as pl
import pytest
import torch

from benchmarks import chosen_on_val, reproduction
from benchmarks.int16 import clip
from tasks.datasets.labels import SPLITS
from tests.support.command import ROOT, metrics_of
from tests.support.synthetic import make_labels, write_sweep


def test_the_evidence_quotes_the_published_figures_and_says_what_made_ours():
    evidence, published = pl.read_csv(reproduction.EVIDENCE), pl.read_csv(ROOT / "results/published.csv")
    both = evidence.join(published, on=reproduction.KEYS, nulls_equal=True)
    assert len(both) == len(evidence) > 0 and both["paper"].to_list() == both["value"].to_list()
    assert len(evidence.drop_nulls(["ours", "commit", "machine", "command"])) == len(evidence)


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


@pytest.mark.usefixtures("in_process", "orch")
def test_each_world_is_tested_by_itself_and_seeds_are_no_candidates(tmp_path, stored, monkeypatch, capsys):
    def run(**experiment):
        sweep = write_sweep(tmp_path, experiments={"main": {"methods": "int_prim", **experiment}})
        monkeypatch.setattr(sys, "argv", ["chosen_on_val", str(sweep)])
        chosen_on_val.main()

    run(world=["open", "closed"])
    printed = dict(re.findall(r"(open|closed) int_prim: .* unseen ([\d.]+)", capsys.readouterr().out))
    rows = metrics_of(tmp_path).filter(metric="unseen").select("world", "value").rows()
    assert printed == {world: f"{value:.1f}" for world, value in rows} and len(printed) == 2
    with pytest.raises(SystemExit):
        run(shots=2)
    assert "is no candidate" in capsys.readouterr().err


@pytest.mark.skipif(
    not shutil.which("cc") or not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="it needs a C compiler and AVX2",
)
def test_a_linear_layer_in_integers_agrees_with_floats_and_never_overflows():
    library, generator = clip.compiled(ROOT / "benchmarks/int16/product.c"), torch.Generator().manual_seed(0)
    for count, depth in ((5, 512), (8, 1024), (257, 4096)):
        rows, weight, bias = (torch.randn(shape, generator=generator) for shape in ((count, depth), (32, depth), (32,)))
        rows[0] = weight[0] = 1  # these have the largest product that their lengths allow
        rows[1] = -weight[1]
        rows[2, 7] = weight[2, 7] = 500  # transformers have a few such outliers
        rows[3] = 0
        errors = clip.Linear(library, weight, bias)(rows) - (rows.double() @ weight.double().T + bias)
        assert (errors.abs() <= 2e-3 * rows.norm(dim=1, keepdim=True) * weight.norm(dim=1)).all()
        assert errors[4:, 3:].norm() < 1e-3 * (rows[4:] @ weight[3:].T).norm()
