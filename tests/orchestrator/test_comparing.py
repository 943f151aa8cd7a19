"""`orch report --mine` and `--against RUN`, and figures that agree with the tables."""

import io

import numpy as np
import polars as pl
import pytest

from orchestrator import load_run, run_sweep
from orchestrator.report.figures import charts_of
from orchestrator.runs.scores import scores_of
from tests.support.command import metrics_of
from tests.support.synthetic import write_sweep

pytestmark = pytest.mark.usefixtures("stored")

TOY = {"format": "table", "path": "labels.csv"}


def sweep(folder, methods, *, results="results", experiment=(), **keys):
    file = write_sweep(folder, experiments={"main": {"methods": methods, **dict(experiment)}}, **keys)
    run_sweep(file, results=results, quiet=True)


def rows(orch, *options):
    text = orch("report", *options, "--format", "csv", "--decimals", 9).succeeded().out
    return pl.read_csv(io.StringIO(text), infer_schema_length=None)


def test_mine_is_set_against_each_other_method_on_each_dataset_and_over_all(orch, tmp_path):
    sweep(tmp_path, ["gls_pair", "gde_prim", "zs_prim"], datasets={"toy": TOY, "small": TOY | {"max_per_pair": 2}})
    found, metrics = rows(orch, "--mine", "method=gls_pair"), metrics_of(tmp_path).filter(metric="hm_exact")
    assert len(found) == 6
    for method, title in (("gde_prim", "GDE-Prim"), ("zs_prim", "ZS-Prim")):
        own = found.filter(against=title)
        gaps = metrics.filter(method="gls_pair")["value"] - metrics.filter(method=method)["value"]
        assert own["difference"].to_list() == pytest.approx([*gaps, gaps.mean()])
        # The two datasets share their test images, so their errors are added in full.
        assert own["difference_low"][2] == pytest.approx(own["difference_low"][:2].mean())
    for low, high, verdict in found.select("difference_low", "difference_high", "verdict").rows():
        assert verdict == ("ahead" if low > 0 else "behind" if high < 0 else "not significant")
    mirrored = rows(orch, "--mine", "method=gde_prim").filter(against="GLS-Pair")
    assert (-mirrored["difference_high"]).to_list() == pytest.approx(found.filter(against="GDE-Prim")["difference_low"])
    assert "method=gls_pair" in orch("report", "--mine", "method=gls_piar").refused().err
    assert "no other model" in orch("report", "--mine", "model=mine").refused().err


def test_another_run_is_compared_on_shared_splits_and_its_changes_are_not_averaged_away(orch, tmp_path):
    methods = ["gde_prim", "gls_pair"]
    for results, seeds, shrinkage in (("before", [0, 1, 2], 0.01), ("results", [1, 2], 0.99)):
        datasets = {"toy": TOY | {"resplit": True, "seed": seeds}}
        sweep(tmp_path, methods, results=results, experiment={"gls_shrinkage": shrinkage}, datasets=datasets)
    options = ("--against", "before/test", "--metric", "hm_exact")
    gaps = dict(rows(orch, *options).select("method", "difference").rows())
    now, before = (
        load_run(run).metrics.filter(pl.col("split_seed") > 0, method="gls_pair", metric="hm_exact")["value"].mean()
        for run in ("test", "before/test")
    )
    assert gaps == pytest.approx({"gde_prim": 0, "gls_pair": now - before}) and now != before
    text = " ".join(orch("report", *options).succeeded().out.split())
    assert "gls_shrinkage is 0.99 here, and 0.01 there" in text and f"hm_exact: {now - before:+.2f}" in text


@pytest.mark.slow
def test_a_narrow_figure_of_one_split_says_so_and_the_page_opens_with_a_picture(orch, tmp_path):
    model = {"encoder": "precomputed", "path": "mine.npz", "display_name": "Same"}
    datasets = {"toy": TOY | {"resplit": True, "seed": [3, 4]}}
    sweep(tmp_path, "gde_prim", models={"a": model, "b": model}, datasets=datasets)
    run = load_run()
    charts = {chart.name.partition("-")[0]: chart for chart in charts_of(run, scores_of(run))}
    assert charts.keys() == {"ranking", "curves", "accuracy"}
    assert all("split 3" in charts[kind].draw(3.3).get_suptitle() for kind in ("curves", "accuracy"))
    assert list(charts["curves"].panels) == ["Same (a)", "Same (b)"]
    dot = charts["ranking"].draw().axes[0].lines[1].get_xdata()
    assert np.allclose(dot, run.metrics.filter(model="a", metric="hm_exact")["value"].mean())
    page = orch("report", "--format", "html").succeeded().out
    assert page.index("<img") < page.index("<h2") and "Same (b)" in page
