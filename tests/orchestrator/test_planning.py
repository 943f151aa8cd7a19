import json

import numpy as np
import pytest

from tests.support.synthetic import write_sweep


@pytest.fixture
def plan(orch, tmp_path, stored):
    def cells(experiments, *options):
        done = orch("sweep", write_sweep(tmp_path, experiments=experiments), "--dry-run", "--json", *options)
        assert done.status == 0, done.err
        return json.loads(done.out)["cells"]

    return cells


def column(cells, *names):
    return [tuple(cell[name] for name in names) for cell in cells]


def test_the_default_grid(plan, tmp_path):
    assert column(
        plan({"main": None}), "task", "geometry", "weighting", "whitening", "base_point", "methods", "cached"
    ) == [
        ("czsl", "euclidean", None, "none", None, ["zs_pair", "zs_prim"], False),
        ("czsl", "euclidean", "uniform", "none", "weighted", ["gde_pair", "gde_prim", "int_prim"], False),
    ]
    assert not (tmp_path / "cache").exists() and not (tmp_path / "results").exists()


def test_a_number_is_an_axis_only_where_it_applies(plan):
    grid = {"weighting": ["alignment", "sample"], "temperature": [0.1, 0.2], "methods": "gde_pair"}
    cells = plan(
        {"main": grid | {"geometry": ["native", "euclidean"]}, "white": {"geometry": "spherical", "whitening": "paper"}}
    )
    assert column(cells, "weighting", "temperature", "shrinkage", "strength") == [
        ("alignment", 0.1, None, None),
        ("alignment", 0.2, None, None),
        ("sample", None, None, None),
        ("uniform", None, 0.1, 0.5),
    ]


def test_experiments_share_cells_unless_their_prompts_matter(plan):
    cells = plan({"a": {}, "b": {"task": "robustness", "prompts": {"obj": "the {obj}"}}})
    assert [cell["cell"] == cells[n]["cell"] for n, cell in enumerate(cells[2:])] == [False, True]
    assert cells[3]["methods"] == ["gde_prim", "int_prim"]


def test_what_cannot_exist_is_left_out_with_its_reason(orch, tmp_path, stored):
    np.savez(tmp_path / "mine.npz", images=stored["images"], image_embeddings=stored["image_embeddings"])
    sweep = write_sweep(tmp_path, experiments={"main": {"weighting": ["alignment", "sample"]}})
    out = orch("sweep", sweep, "--dry-run").succeeded().out
    assert "main: zs_pair, zs_prim for mine (the model has no text embeddings)" in out
    assert "main: weighting alignment for mine" in out
    assert "1 cell: 1 to compute" in out


def test_only_narrows_by_every_key(plan):
    experiments = {"a": {"weighting": ["uniform", "sample", "alignment"]}, "b": {"weighting": "sample"}}
    cells = plan(experiments, "--only", "weighting=sample,uniform", "--only", "experiment=a")
    assert column(cells, "experiment", "weighting") == [("a", None), ("a", "uniform"), ("a", "sample")]


def test_a_dry_run_needs_no_data(orch, tmp_path):
    sweep = write_sweep(tmp_path)
    assert (
        column(json.loads(orch("sweep", sweep, "--dry-run", "--json").succeeded().out)["cells"], "cached")
        == [(None,)] * 2
    )
    assert "labels.csv: no such file" in orch("sweep", sweep, "--dry-run").succeeded().out
