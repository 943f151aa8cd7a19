"""Default weights in a sweep, and robustness with and without the training images' group labels."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import orchestrator
from orchestrator.report.figures import charts_of
from orchestrator.runs.scores import scores_of
from tests.support.command import metrics_of
from tests.support.synthetic import write_sweep

pytestmark = pytest.mark.usefixtures("stored")


def robustness(folder, path="labels.csv", **keys):
    experiment = {"task": "robustness", "methods": "linear_probe"} | keys
    return write_sweep(folder, datasets={"toy": {"format": "table", "path": path}}, experiments={"main": experiment})


def values(folder, **columns):
    rows = metrics_of(folder).filter(**columns).sort("weighting", "method", "metric")
    return rows.select("weighting", "method", "metric", "value")


@pytest.mark.slow
def test_only_the_papers_methods_balance_the_pairs_by_default(orch, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Plain:\n    def fit(self, primitives):\n        assert (primitives.weights == 1).all()\n"
        "        self.primitives = primitives\n"
        "    def concept_scores(self, points, kind):\n        return points @ self.primitives.intrinsic(kind).T\n"
    )
    papers = ["gde_pair", "gde_prim", "int_prim"]
    others = ["gls_pair", "fused_pair", "linear_probe", "ridge_probe", "knn", "mine:Plain"]
    experiments = {"main": {"methods": papers + others}, "given": {"methods": "knn", "weighting": "uniform"}}
    orch("sweep", write_sweep(tmp_path, experiments=experiments)).succeeded()
    found = dict(metrics_of(tmp_path).filter(experiment="main").select("method", "weighting").rows())
    assert found == dict.fromkeys(papers, "uniform") | dict.fromkeys(others, "sample")
    assert set(metrics_of(tmp_path).filter(experiment="given")["weighting"]) == {"uniform"}
    orch("fit", "sweep.yaml", "--only=method=gls_pair", "--output=fit.safetensors").succeeded()
    assert orchestrator.PrimitiveClassifier.load("fit.safetensors").weighting == "sample"


def test_every_table_page_and_figure_says_where_group_labels_were_used(orch, tmp_path):
    methods = ["zs_prim", "int_prim", "gls_pair", "ridge_probe"]
    orch("sweep", robustness(tmp_path, weighting=["sample", "uniform"], methods=methods, gls_shrinkage=0.5)).succeeded()
    expected = {
        ("zs_prim", None): "none",
        ("int_prim", "sample"): "none",
        ("int_prim", "uniform"): "training",
        ("gls_pair", "sample"): "training",
        ("gls_pair", "uniform"): "training",
        ("ridge_probe", "sample"): "choosing",
        ("ridge_probe", "uniform"): "training and choosing",
    }
    rows = metrics_of(tmp_path).select("method", "weighting", "group_labels").rows()
    assert {(method, weighting): use for method, weighting, use in rows} == expected
    only = ["--only=method=ridge_probe", "--only=weighting=uniform"]
    for command, formats in {"table": [], "report": ["html"], "mistakes": None}.items():
        for form in ["rich"] if formats is None else ["rich", "markdown", "latex", "csv", *formats]:
            text = " ".join(orch(command, *only, "--format", form).succeeded().out.lower().split())
            assert "training and choosing" in text, (command, form)
    run = orchestrator.load_run("test")
    _, heat_map = charts_of(run, scores_of(run, only=["method=ridge_probe", "weighting=uniform"]))
    assert "training and choosing" in " ".join(heat_map.draw(3.3).axes[0].get_title().split())


def test_few_shots_are_drawn_by_group_labels(orch, tmp_path):
    orch("sweep", robustness(tmp_path, methods="int_prim", weighting="sample", shots=[1, "all"], seeds=1)).succeeded()
    assert dict(metrics_of(tmp_path).select("shots", "group_labels").rows()) == {1: "training", None: "none"}


@pytest.mark.parametrize("form", ["empty", "NaN", "no column", "some"])
def test_training_rows_may_lack_their_attribute(orch, tmp_path, form):
    keys = {"weighting": ["sample", "class", "afr"], "methods": ["int_prim", "linear_probe"], "linear_penalty": 0.01}
    orch("sweep", robustness(tmp_path, **keys, afr_gamma={"tune": [0, 4]})).succeeded()
    whole, table, path = values(tmp_path), pl.read_csv(tmp_path / "labels.csv"), "lacking.csv"
    if form == "no column":
        (tmp_path / (path := "tables")).mkdir()
        for (split,), rows in table.group_by("split"):
            rows.drop("split", *["attr"] * (split == "train")).write_csv(tmp_path / path / f"{split}.csv")
    else:
        lacks = (pl.col("split") == "train") & ((pl.col("attr") != "a0") | (form != "some"))
        blank = pl.lit("NaN" if form == "NaN" else None)
        table.with_columns(attr=pl.when(lacks).then(blank).otherwise("attr")).write_csv(tmp_path / path)
    sweep = robustness(tmp_path, path, **keys, afr_gamma={"tune": [0, 4]})
    orch("sweep", sweep).succeeded()
    found, is_defined = values(tmp_path), pl.col("metric") != "weighted_acc"
    assert_frame_equal(found.filter(is_defined), whole.filter(is_defined))
    assert found.filter(~is_defined)["value"].is_null().all()
    assert "5 attributes" in orch("data", "check", sweep).succeeded().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("experiments.main.task=czsl", "czsl"),
        ("experiments.main.weighting=uniform", "uniform"),
        ("experiments.main.methods=int_prim", "uniform"),
        ("datasets.toy.max_per_pair=2", "max_per_pair"),
    ],
)
def test_what_needs_the_attributes_names_the_rows_that_lack_them(orch, tmp_path, change, cause):
    table = pl.read_csv(tmp_path / "labels.csv").sort("split", descending=True)
    row = table["split"].index_of("train")
    table[row, "attr"] = None
    table.write_csv(tmp_path / "labels.csv")
    message = orch("sweep", robustness(tmp_path), "--set", change).refused().err
    assert cause in message and f"line {row + 2}: no attr" in message


def test_the_mean_over_groups(orch, tmp_path):
    orch("sweep", robustness(tmp_path, methods="int_prim")).succeeded()
    rows = orchestrator.predictions(orchestrator.load_run("test"))
    groups = rows.group_by("attr", "obj").agg(right=(pl.col("obj") == pl.col("predicted_obj")).mean())
    assert values(tmp_path, metric="mean_group_acc")["value"].item() == pytest.approx(100 * groups["right"].mean())
