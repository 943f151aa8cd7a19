"""`orch table` and `make_table`, on real runs."""

import io
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt

from orchestrator import InputError, load_run, make_table, run_sweep
from tests.support.awkward import LABELS
from tests.support.command import heavy_imports, metrics_of, statuses
from tests.support.synthetic import make_embeddings, make_labels, stored_arrays, write_sweep, write_table

NAMES = (*LABELS, '(a) -- "b" & #1', "Łódź ü")
METHODS = {"zs_pair": "ZS-Pair", "gde_pair": "GDE-Pair", "gls_pair": "GLS-Pair"}
MAIN = ("--experiment", "main", "--only", "model=m0", "--only", "whitening=none")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("run"), make_labels()
    for seed, name in enumerate(("one", "two")):
        np.savez(
            folder / f"{name}.npz", **stored_arrays(write_table(folder, labels), *make_embeddings(labels, seed=seed))
        )
    models = {
        f"m{n}": {"encoder": "precomputed", "path": "{dataset}.npz", "display_name": name}
        for n, name in enumerate(NAMES)
    }
    table = {"format": "table", "path": "labels.csv"}
    experiments = {
        "main": {"whitening": ["none", "paper"], "methods": list(METHODS)},
        "again": {"models": "m0", "methods": "gde_pair"},
        "few": {"models": "m0", "shots": 1, "seeds": 3, "methods": "gde_pair"},
        "groups": {"models": "m0", "task": "robustness"},
    }
    datasets = {"one": table | {"display_name": "=One"}, "two": table}
    sweep = write_sweep(folder, models=models, datasets=datasets, experiments=experiments)
    run_sweep(sweep, results=folder / "results", cache=folder / "cache", quiet=True)
    return folder


@pytest.fixture
def metrics(finished, tmp_path):
    shutil.copytree(finished / "results", tmp_path / "results")
    return metrics_of(tmp_path)


def test_methods_by_datasets_in_every_format(orch, metrics, tmp_path):
    def table(form, *options):
        done = orch(
            "table",
            *MAIN,
            "--rows",
            "method",
            "--columns",
            "dataset",
            "--metric",
            "hm_exact",
            "--format",
            form,
            *options,
        )
        assert done.status == 0 and done.err == ""
        return done.out

    own = metrics.filter(experiment="main", model="m0", whitening="none", metric="hm_exact")
    values = np.array([[own.filter(method=m, dataset=d)["value"].item() for d in ("one", "two")] for m in METHODS])
    is_best = values.round(1) == values.round(1).max(axis=0)

    def rows(bold, between):
        cells = [
            [bold % f"{v:.1f}" if b else f"{v:.1f}" for v, b in zip(*row, strict=True)]
            for row in zip(values, is_best, strict=True)
        ]
        return [between.join([title, *row]) for title, row in zip(METHODS.values(), cells, strict=True)]

    lines = table("latex").splitlines()
    assert lines[0].startswith(r"\begin{tabular}{lrr}") and lines[-1] == r"\end{tabular}"
    assert lines[2:7] == [
        r"Method & =One & two \\",
        r"\midrule",
        *(rf"{row} \\" for row in rows(r"\textbf{%s}", " & ")),
    ]
    assert table("markdown").splitlines()[2:] == [f"| {row} |" for row in rows("**%s**", " | ")]
    assert [" ".join(line.split()) for line in table("rich").splitlines()[2:]] == rows("%s^", " ")
    assert "*" not in table("markdown", "--best", "none")
    frame = pl.read_csv(io.StringIO(table("csv", "--intervals", "--decimals", 9)))
    assert frame.columns == ["Method", "'=One", "'=One low", "'=One high", "two", "two low", "two high"]
    np.testing.assert_allclose(frame["two high"], own.filter(dataset="two")["high"])

    only = {"experiment": "main", "model": "m0", "whitening": "none"}
    made = make_table("test", rows="method", metric="hm_exact", only=only)
    assert made.latex() == table("latex") and repr(made) == table("rich")
    np.testing.assert_allclose(made.frame().drop("Method"), values)
    assert heavy_imports("table", *MAIN, cwd=tmp_path) == []


def test_results_that_fall_in_one_place_are_never_picked_or_averaged(orch, metrics):
    error = orch("table", "--experiment", "main", "--rows", "method", "--only", "model=m0,m1").refused().err
    assert "They differ in model, whitening." in error and "--only whitening=none or paper" in error
    assert orch("table", "--experiment", "main", "--rows", "model,whitening,method").status == 0
    shared = ("--experiment", "main,again", "--only", "model=m0", "--only", "whitening=none", "--rows", "method")
    assert len(orch("table", *shared, "--format", "csv").succeeded().out.splitlines()) == 4
    assert "--metric hm_exact or --metric worst_group_acc" in orch("table").refused().err


def test_means_over_seeds_are_announced_and_can_be_taken_apart(orch, metrics):
    values = metrics.filter(experiment="few", dataset="two", metric="hm_exact")["value"]
    done = orch("table", "--experiment", "few", "--sd").succeeded()
    assert f"{values.mean():.1f}±{values.std():.1f}" in done.out and "means over 3 seeds" in done.err
    assert make_table(rows="seed", only={"experiment": "few"}).frame()["two"].to_list() == values.to_list()
    assert make_table(only={"experiment": "few", "seed": 1}).frame()["two"].item() == values[1]


def test_the_lowest_gap_is_the_best_and_methods_in_columns_compete_within_a_row(orch, metrics):
    options = ("--rows", "dataset", "--columns", "method", "--metric", "avg_acc,gap", "--format", "markdown")
    for row in orch("table", *options, "--decimals", 6).succeeded().out.splitlines()[2:]:
        cells = row.strip("| ").split(" | ")[1:]
        for own, choose in ((cells[::2], max), (cells[1::2], min)):
            numbers = [float(cell.strip("*")) for cell in own]
            assert ["*" in cell for cell in own] == [n == choose(numbers) and len(set(numbers)) > 1 for n in numbers]


def test_several_runs(orch, metrics, finished, tmp_path):
    change = ("--set", "experiments.again.weighting=sample", "--set", "datasets.two.display_name=Second")
    assert (
        orch(
            "sweep",
            finished / "sweep.yaml",
            "--results",
            "other",
            "--cache",
            finished / "cache",
            *change,
            "--only",
            "experiment=again",
        ).status
        == 0
    )
    assert (
        "They differ in weighting"
        in orch("table", "test", "other/test", "--experiment", "again", "--rows", "method").refused().err
    )
    table = make_table(load_run("test"), "other/test", rows="run", only={"experiment": "again"})
    assert table.frame()["Run"].to_list() == ["test 1", "test 2"]
    done = orch("table", "other/test", "--only", "task=czsl", "--only", "model=m0").succeeded()
    assert "pending" in done.out and "did not run" in done.err and str(tmp_path) not in done.out


def test_a_display_name_changes_no_result(finished, tmp_path):
    overrides = ["models.m0.display_name=New"]
    run_sweep(finished / "sweep.yaml", results=tmp_path / "results", cache=finished / "cache", overrides=overrides)
    assert set(statuses(tmp_path)) == {"cached"}


def test_names_stay_text(orch, metrics, tmp_path):
    def table(form, *axes):
        only = ("--experiment", "main", "--only", "whitening=none", "--only", "method=gde_pair")
        return orch("table", *only, *axes, "--format", form, "--intervals").succeeded().out

    shown = {name.replace("\x1b", "\\x1b") for name in NAMES}
    for axes in (("--rows", "model"), ("--rows", "dataset", "--columns", "model")):
        tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table("markdown", *axes))
        inline = [child for token in tokens for child in token.children or ()]
        assert {child.type for child in inline} <= {"text", "strong_open", "strong_close"}
        assert shown <= {child.content for child in inline}
        assert all(name in table("rich", *axes) for name in shown)
        assert not re.search(r"(?m)(^|,)\"?=|\x1b", table("csv", *axes))
    if shutil.which("pdflatex"):
        (tmp_path / "a.tex").write_text(table("latex", "--rows", "model,method"))
        (tmp_path / "b.tex").write_text(table("latex", "--rows", "dataset", "--columns", "model,metric"))
        paper = (
            r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}\input{a}\input{b}\end{document}"
        )
        (tmp_path / "paper.tex").write_text(paper)
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "-draftmode", "paper"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0, done.stdout[-2000:]


@pytest.mark.parametrize("name", ["t.tex", "t.md", "t.csv", "t.txt"])
def test_only_its_own_file_is_replaced(orch, metrics, tmp_path, name):
    for decimals in (1, 2):
        assert orch("table", *MAIN, "--output", name, "--decimals", decimals).status == 0
    (tmp_path / name).write_text(mine := "Mine\n" + (tmp_path / name).read_text())
    assert "is not known to be as orch wrote it" in orch("table", *MAIN, "--output", name).refused().err
    assert (tmp_path / name).read_text() == mine


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--rows", "methd"), "Did you mean 'method'"),
        (("--rows", "method", "--columns", "methods"), "named twice"),
        (("--metric", "hm_exakt"), "Did you mean 'hm_exact'"),
        (("--only", "method=knn"), "unknown method"),
        (("--only", "task=robustness"), "no result passes"),
        (("--sd",), "needs repeated splits"),
        (("--best", "all"), "column, row, none"),
        (("--format", "html"), "unknown format"),
    ],
)
def test_mistakes_are_named(orch, metrics, options, message):
    assert message in orch("table", *MAIN, *options).refused().err
    with pytest.raises(InputError, match="decimals"):
        make_table(decimals=-1)


def test_what_differs_behind_the_table_is_noted(orch, metrics, tmp_path):
    options = ("--only", "model=m0", "--only", "whitening=none", "--only", "weighting=uniform", "--metric", "hm_exact")
    done = orch(
        "table",
        *options,
        "--experiment",
        "main,few",
        "--only",
        "method=zs_pair,gde_pair",
        "--rows",
        "experiment,method",
    ).succeeded()
    assert "differ in shots (all, 1)" in done.err and "ZS-Pair" in done.out

    shutil.copytree("results/test", "other")
    (tmp_path / "other/run.json").write_text(
        re.sub(r'("test_images": ")', r"\1x", (tmp_path / "other/run.json").read_text())
    )
    done = orch("table", "test", "other", "--experiment", "again", "--rows", "run").succeeded()
    assert "not all of the same test images" in done.err and "^" not in done.out
