"""What is derived from the tables of axes, methods and tasks."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import load_run
from orchestrator.planning.planner import make_plan
from orchestrator.sweepfile.schema import Sweep
from tasks.encoders.base import Traits
from tasks.model.estimator import Search
from tasks.study.axes import AXES
from tasks.study.methods import METHODS
from tasks.study.tasks import TASKS
from tests.support.command import ROOT, metrics_of, record_of
from tests.support.synthetic import write_sweep


def some_of(*values):
    return st.lists(st.sampled_from(values), min_size=1, unique_by=str)


GRIDS = st.fixed_dictionaries(
    {"methods": st.just(["gls_pair"])},
    optional={
        "geometry": some_of("euclidean", "spherical", "hyperbolic"),
        "weighting": some_of("alignment", "uniform", "a:B", "a:C"),
        "whitening": some_of("none", "paper"),
        "temperature": some_of(0.1, 0.2, {"tune": [0.3, 0.4, 0.5]}),
        "strength": some_of(0.0, 1.0, {"tune": [0.3, 0.4]}),
        "gls_shrinkage": some_of(0.1, {"tune": [0.3, 0.4]}),
        "feasibility": some_of("none", "primitives"),
        "shots": some_of(1, 2, "all"),
        "seeds": st.integers(1, 2),
    },
)


@given(grid=GRIDS)
def test_each_cell_of_a_grid_has_a_label_of_its_own(grid):
    keys = {"models": {"m": {"encoder": "precomputed", "path": "m.npz"}}, "datasets": {"d": {"format": "shapes"}}}
    sweep = Sweep.model_validate(keys | {"name": "x", "experiments": {"main": grid}})
    cells = [entry.cell for entry in make_plan(sweep, {("m", "d"): Traits("euclidean", has_text=True)}).entries]
    assert len({cell.label for cell in cells}) == len(cells)


def test_a_search_takes_the_first_of_the_best():
    search = Search("czsl")
    for metrics in [{}, {"auc_exact": 0.0}, {"auc_exact": 5.0}, {"auc_exact": 5.0}]:
        search.record(metrics)
    assert search.best() == 2


@pytest.mark.usefixtures("shared_ray", "stored")
@pytest.mark.slow
def test_trials_and_the_estimator_choose_the_same_hyperparameter(orch, tmp_path):
    tuned = {"methods": "gls_pair", "gls_shrinkage": {"tune": list(AXES["gls_shrinkage"].candidates)}}
    write_sweep(tmp_path, experiments={"itself": {"methods": "gls_pair"}, "tuned": tuned})
    orch("sweep", "sweep.yaml").succeeded()
    itself, by_tune = (metrics_of(tmp_path).filter(experiment=name) for name in ("itself", "tuned"))
    assert itself.drop("experiment", "cell").equals(by_tune.drop("experiment", "cell"))
    trials = load_run().table("trials")
    assert len(trials) == 7 and trials.filter("chosen")["gls_shrinkage"].item() == itself["gls_shrinkage"][0]


@pytest.mark.usefixtures("shared_ray", "stored")
@pytest.mark.parametrize(
    ("table", "name", "change", "recomputed"),
    [
        (METHODS, "gde_prim", {"version": 2}, {"tangent"}),
        (TASKS, "robustness", {"metric_versions": {"gap": 2}}, {"groups"}),
        (AXES, "whitening", {"version": 2}, {"whitened"}),
    ],
)
def test_a_new_version_of_one_formula_keeps_the_other_results(
    orch, tmp_path, monkeypatch, table, name, change, recomputed
):
    experiments = {
        "tangent": {"methods": "gde_prim"},
        "groups": {"methods": "int_prim", "task": "robustness"},
        "whitened": {"methods": "int_prim", "whitening": "paper"},
    }
    write_sweep(tmp_path, experiments=experiments)
    orch("sweep", "sweep.yaml").succeeded()
    monkeypatch.setitem(table, name, replace(table[name], **change))
    cells = json.loads(orch("sweep", "sweep.yaml", "--dry-run", "--json").succeeded().out)["cells"]
    assert {cell["experiment"] for cell in cells if not cell["cached"]} == recomputed


@pytest.mark.usefixtures("shared_ray", "stored")
def test_a_run_that_is_older_than_an_axis_has_it_switched_off(orch, tmp_path):
    write_sweep(tmp_path)
    orch("sweep", "sweep.yaml").succeeded()
    before, record = orch("report").succeeded().out, record_of(tmp_path)
    for cell in record["cells"]:
        del cell["source"], cell["shots"]
    (tmp_path / "results/test/run.json").write_text(json.dumps(record))
    assert orch("report").succeeded().out == before


@pytest.mark.parametrize("word", ["shots", "gls_shrinkage", '"robustness"'])
def test_few_source_files_name_an_axis_or_a_task(word):
    files = [path for package in ("orchestrator", "tasks") for path in (ROOT / package).rglob("*.py")]
    assert 1 <= sum(word in path.read_text() for path in files) <= 7
