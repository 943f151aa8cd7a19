"""`orch report` on real runs."""

import csv
import io
import json
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt

from orchestrator import load_run, predictions
from tests.support.awkward import LABELS, write_awkward_sweep
from tests.support.command import ROOT, heavy_imports, metrics_of, orch_here
from tests.support.synthetic import write_sweep


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert (
        orch_here("sweep", write_awkward_sweep(folder), "--results", folder / "results", "--cache", folder / "c") == 0
    )
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the run's folder alone, and its metrics."""
    shutil.copytree(finished / "results", tmp_path / "results")
    return metrics_of(tmp_path)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def draws_of(folder, row, metric):
    keys = {name: row[name] for name in ("experiment", "cell", "method")}
    file = pl.read_parquet(folder / "results/test/outcomes.parquet").filter(**keys)["file"].item()
    return np.load(folder / "results/test/outcomes" / file)[f"draws/{metric}"]


@pytest.mark.parametrize("width", [60, 80, 160])
def test_every_value_is_shown_whole_within_the_width(orch, run, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    assert max(map(len, orch("report").succeeded().out.splitlines())) <= max(width, 72)
    out = orch("report", "--full").succeeded().out
    assert max(map(len, out.splitlines())) <= width and "…" not in out and "\x1b" not in out
    for metric in ("seen", "unseen", "hm", "hm_exact", "auc_exact", "weighted_acc", "worst_group_acc"):
        assert all(f"{value:.2f}" in out for value in run.filter(metric=metric)["value"])
    assert all(label.replace("\x1b", "\\x1b") in out for label in LABELS)
    out = orch("report", "--mine", "method=gde_pair").succeeded().out
    assert max(map(len, out.splitlines())) <= width
    assert len(re.findall(r"\[-?\d+\.\d\d, -?\d+\.\d\d\]", out)) == len(re.findall(r"[+-]\d+\.\d\d!?$", out, re.M)) > 9


def test_a_winner_is_marked_only_if_its_paired_intervals_exclude_zero(orch, run, tmp_path):
    options = ("--format", "csv", "--experiment", "main", "--metric", "hm_exact,unseen", "--only", "weighting=uniform")
    options += ("--only", "method=gde_pair,gde_prim,int_prim")
    rows, kinds = rows_of(orch("report", *options, "--decimals", 9).succeeded().out), set()
    for cell, metric in {(row["cell"], row["metric"]) for row in rows}:
        own = [row for row in rows if (row["cell"], row["metric"]) == (cell, metric)]
        best, *others = sorted(own, key=lambda row: -float(row["value"]))
        draws = draws_of(tmp_path, best, metric)
        clear = [np.percentile(draws - draws_of(tmp_path, row, metric), 2.5) > 0 for row in others]
        kinds.add(all(clear))
        assert (best["mark"] in ("best", "overall")) == all(clear)
        assert [row["mark"] for row in others] == ["" if ahead or not any(clear) else "tied" for ahead in clear]
        assert [float(best["low"]), float(best["high"])] == pytest.approx(np.percentile(draws, [2.5, 97.5]), abs=1e-4)
    assert kinds == {True, False}

    shutil.rmtree(tmp_path / "results/test/outcomes")
    assert {row["mark"] for row in rows_of(orch("report", *options).succeeded().out)} == {""}
    assert "no winner can be named" in " ".join(orch("report").succeeded().out.split())


def test_the_summary_names_the_best_and_counts_the_claims(orch, run):
    text = orch("report", "--format", "markdown").succeeded().out.replace("\\", "")
    best = run.filter(metric="hm_exact").sort("value").row(-1, named=True)
    assert "hm_exact {value:.2f} [{low:.2f}, {high:.2f}], hm_val".format(**best) in text
    wide = run.filter(metric="hm").unique(["cell", "method"]).pivot("method", index="cell", values="value")
    wide = wide.drop_nulls("gde_pair")
    assert (
        f"GDE-Prim over GDE-Pair, by hm: holds in {(wide['gde_prim'] > wide['gde_pair']).sum()} of {len(wide)} " in text
    )
    for claim in ("Whitening helps", "raise worst-group", "unweighted base point, by hm:", "Weighted primitives"):
        assert claim in text
    assert "Euclidean beats" not in text
    assert "claims" not in orch("report", "--format", "markdown", "--experiment", "=tuned").succeeded().out


def test_by_default_it_answers_first_on_one_screen(orch, run):
    out = orch("report", "--only", "task=czsl,robustness").succeeded().out
    assert all(f"{value:.2f}" in out for value in run.filter(metric="hm_exact")["value"])
    lines = (out := orch("report").succeeded().out).splitlines()
    images = predictions(load_run(), experiment="=tuned")
    unseen = len(images.filter(seen=False).unique(["attr", "obj"]))
    assert f"{len(images)} test images of" in out and f"{unseen} unseen pairs" in out
    assert len(lines) <= 48 and "Problems" not in out and lines[-1].startswith("Add --full")
    best = run.filter(metric="hm_exact").sort("value").row(-1, named=True)
    own = dict(run.filter(cell=best["cell"], method=best["method"]).select("metric", "value").rows())
    assert " ".join(f"{own[name]:.2f}" for name in ("seen", "unseen", "hm_exact", "auc_exact")) in " ".join(out.split())

    out = orch("report", "--experiment", "groups", "--only", "model=[red]", "--only", "method=int_prim").succeeded().out
    groups = load_run().table("groups").filter(kind="pair", task="robustness", model="[red]", method="int_prim")
    worst = groups.sort("accuracy", "count", descending=[False, True], maintain_order=True).row(0, named=True)
    assert "{attr} {obj} ({count})".format(**worst).replace("\x1b", "\\x1b") in out and "weighted_acc" in out


def test_csv_has_the_metrics_of_the_other_formats(orch, run):
    rows = rows_of(orch("report", "--format", "csv", "--only", "task=czsl,robustness").succeeded().out)
    czsl = {"seen", "unseen", "hm", "hm_exact", "auc_exact"}
    assert {row["metric"] for row in rows} == czsl | {
        "avg_acc",
        "weighted_acc",
        "worst_group_acc",
        "gap",
        "mean_group_acc",
    }


def test_experiments_that_differ_only_in_their_prompts_are_told_apart(orch, tmp_path, stored):
    other = np.char.replace(stored["texts"], "a photo", "a sketch")
    vectors = stored["text_embeddings"]
    both = {"texts": np.append(stored["texts"], other), "text_embeddings": np.vstack([vectors, vectors[::-1]])}
    np.savez(tmp_path / "mine.npz", **stored | both)
    experiments = {
        word: {"methods": "zs_pair", "prompts": {"pair": f"a {word} of a {{attr}} {{obj}}"}}
        for word in ("photo", "sketch")
    }
    assert orch("sweep", write_sweep(tmp_path, experiments=experiments)).status == 0
    assert "mine (sketch) ZS-Pair" in orch("report").succeeded().out
    assert "They differ in experiment" in orch("table", "--rows", "method").refused().err


def test_labels_stay_text_in_markdown_and_csv(orch, run):
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(orch("report", "--format", "markdown").succeeded().out)
    )
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close", "em_open", "em_close"}
    assert {label.replace("\x1b", "\\x1b") for label in LABELS} <= {child.content for child in inline}

    rows = rows_of(orch("report", "--format", "csv", "--metric", "all", "--decimals", 12).succeeded().out)
    assert {"'=1+1", "<script>", "[red]", "a_b%"} <= {row["model"] for row in rows} and len(rows) == len(run)
    assert sorted(float(r["value"]) for r in rows if r["value"]) == pytest.approx(
        run["value"].drop_nulls().sort().to_list()
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_latex_compiles_alone_and_inside_a_paper(orch, run, tmp_path):
    assert orch("report", "--output", "alone.tex", "--intervals").status == 0
    assert r"a\_b\%" in (tmp_path / "alone.tex").read_text()
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{alone}\typeout{after}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    for name in ("alone", "paper"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "-draftmode", name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0, done.stdout[-2000:]
    assert "after" in done.stdout


@pytest.mark.slow
def test_figures_and_the_page_need_neither_torch_nor_ray_nor_the_data(run, tmp_path):
    options = ("--only", "model=<script>,=1+1", "--only", "base_point=weighted", "--only", "weighting=uniform")
    assert heavy_imports("report", *options, "--output", "page.html", "--figures", "f", cwd=tmp_path) == []
    kinds = {"ranking", "curves", "accuracy", "tuning", "variance", "radii", "samples"}
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        files = list((tmp_path / "f").glob(f"*.{suffix}"))
        assert {file.stem.split("-")[0] for file in files} == kinds
        assert all(file.read_bytes().startswith(start) for file in files)
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "taken for" in page
    assert page.count('<img src="data:image/png') == len(files) and page.count('<img src="data:image/jpeg') >= 12


def test_the_options_that_a_released_run_chose_are_shown(orch):
    folder = ROOT / "tests/release/0.2.0/results/test"
    chosen = pl.read_parquet(folder / "options.parquet").select("option", "value").rows()
    text = " ".join(orch("report", folder, "--full").succeeded().out.split())
    assert chosen and all(f"options.{name} {value:g}" in text for name, value in chosen)


def test_the_mistakes_are_the_most_confident_ones(run, tmp_path):
    folder = tmp_path / "results/test"
    pictures = pl.read_parquet(folder / "pictures.parquet").drop_nulls("predicted_attr")
    for (file,), own in pictures.group_by("outcomes"):
        assert own["lead"].to_list() == sorted(np.load(folder / "outcomes" / file)["lead"], reverse=True)[: len(own)]
    assert len(pictures) and pictures.filter(attr=pl.col("predicted_attr"), obj=pl.col("predicted_obj")).is_empty()


@pytest.mark.slow
def test_against_another_run_and_the_paper(orch, run, finished, tmp_path):
    change = ("--set", "experiments.main.temperature=0.01", "--only", "experiment=main", "--only", "model=[red]")
    assert orch("sweep", finished / "sweep.yaml", "--results", "cold", *change).status == 0
    rows = rows_of(orch("report", "cold/test", "--against", "test", "--format", "csv", "--decimals", 6).succeeded().out)
    assert {row["status"] for row in rows} == {"done", "pending"}
    rows = [row for row in rows if row["status"] == "done"]
    for row in rows:
        assert float(row["difference"]) == pytest.approx(float(row["value"]) - float(row["other"]), abs=1e-5)
        assert float(row["difference_low"]) <= float(row["difference"]) <= float(row["difference_high"])
    moved = {row["weighting"] for row in rows if float(row["difference_high"]) or float(row["difference_low"])}
    assert moved == {"alignment"} and re.search(
        r"hm_exact: \S+ on average", orch("report", "cold/test", "--against", "test").succeeded().out
    )
    assert "pending" in orch("report", "cold/test").succeeded().out
    assert "Nothing to compare" in orch("report", "--against", "paper").succeeded().out


def test_options_that_do_not_fit_and_a_run_that_cannot_be_read(orch, run, finished, tmp_path):
    def refusal(*arguments):
        done = orch("report", *arguments)
        assert done.status == 2
        return done.err

    assert "Did you mean 'auc'" in refusal("--metric", "aux")
    assert "Did you mean 'main'" in refusal("--experiment", "mian")
    assert "Did you mean 'latex'" in refusal("--format", "late")
    assert "passes every filter" in refusal("--experiment", "shape", "--only", "method=gde_pair")
    assert "could overwrite" in refusal("--output", "results/test/run.json", "--format", "csv")
    assert "no runs here" in refusal("--results", "elsewhere")
    assert "Did you mean 'test'" in refusal("tset")
    pl.DataFrame(schema=run.schema).write_parquet(tmp_path / "results/test/metrics.parquet")
    assert "pending" in orch("report").succeeded().out and orch("report", "--format", "html").status == 0
    (tmp_path / "results/test/metrics.parquet").write_bytes(b"")
    assert "metrics.parquet: missing or damaged" in refusal()
    (tmp_path / "results/test/run.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade orch" in refusal()
    assert orch("sweep", finished / "sweep.yaml").status == 2
