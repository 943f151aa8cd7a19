"""Tables with figures that are quoted from other papers, and with the mean over datasets."""

import shutil
import subprocess

import numpy as np
import pytest

from orchestrator import make_table
from tests.support.command import metrics_of
from tests.support.given import cosine_arrays, write_scores_sweep

HEADER = "method,dataset,metric,value,cite,world\n"
ROWS = HEADER + "CGE,toy,hm_field,99.9,naeem_2021,open\ncge,Other Set,hm_field,10.1,naeem_2021,open\n"
ROWS += "CSP,toy,hm_field,3,,open\n"
OPEN = ("--metric", "hm_field", "--only", "world=open", "--published", "papers.csv")


@pytest.fixture(autouse=True)
def run(orch, tmp_path, stored):
    np.savez(tmp_path / "ours.npz", **cosine_arrays(tmp_path / "labels.csv", tmp_path / "mine.npz"))
    sweep = write_scores_sweep(tmp_path, {"main": {"methods": ["zs_prim", "int_prim"], "world": ["open", "closed"]}})
    other = "datasets.other={format: table, path: labels.csv, max_per_pair: 5, display_name: Other set}"
    orch("sweep", sweep, "--set", other).succeeded()
    (tmp_path / "papers.csv").write_text(ROWS)


def test_quoted_rows_and_means_stand_beside_the_runs_own(orch, tmp_path):
    (tmp_path / "papers.csv").write_text(ROWS + "CGE,cgqa,hm_field,1,x,open\nCSP,other,hm_field,-,,open\n")
    table = make_table(metric="hm_field", only={"world": "open"}, published="papers.csv", mean=True, intervals=True)
    rows = {row["Method"]: row for row in table.frame().to_dicts()}
    assert list(rows) == ["ZS-Prim", "Int-Prim", "Our net", "CGE [naeem_2021] (quoted)", "CSP (quoted)"]
    ours = metrics_of(tmp_path).filter(model="ours", world="open", metric="hm_field")["value"]
    assert [row["Mean"] for row in rows.values()][2:] == [pytest.approx(ours.mean()), pytest.approx(55), None]
    assert rows["CSP (quoted)"]["toy low"] is None and rows["Our net"]["toy low"] is not None
    assert table.markdown().count("**99.9**") == 1 and table.latex().count(r"\textsuperscript{\ddag}") == 3
    notes = " ".join(table.notes)
    assert all(words in notes for words in ("1 row (the table has no hm_field of cgqa)", "no value"))
    assert (
        r"CGE\textsuperscript{\ddag}~\cite{naeem_2021}"
        in make_table(
            columns="method", rows="dataset", metric="hm_field", only={"world": "open"}, published="papers.csv"
        ).latex()
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_special_characters_stay_text(orch, tmp_path):
    awkward = r'"A&B_#1 $x$ \input{gone}",toy,hm_field,5,"a}\input{gone}%",open' + "\n=1+1,toy,hm_field,6,~^,open\n"
    (tmp_path / "papers.csv").write_text(ROWS + awkward)
    orch("table", *OPEN, "--mean", "--intervals", "--output", "table.tex").succeeded()
    text = (tmp_path / "table.tex").read_text()
    assert (
        text.count(r"\cite{") == 1 and r"\input" not in text and all(name in text for name in ("Our net", "Int-Prim"))
    )
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        "\n"
        r"\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], stdin=subprocess.DEVNULL, check=True)
    assert "'=1+1" in orch("table", *OPEN, "--format", "csv").succeeded().out


def test_a_spreadsheets_file_with_worlds(orch, tmp_path):
    text = "Method;Dataset;Metric;Value;Cite;World;Year\r\n"
    text += "Cé;toy;HM_field;12,5;k;Closed;2021\r\nCé;toy;hm_field;7%;k;open;2021\r\n"
    (tmp_path / "papers.csv").write_text(text, encoding="utf-8-sig")
    done = orch("table", "--metric", "hm_field", "--columns", "dataset,world", "--published", "papers.csv").succeeded()
    assert done.out.splitlines()[-1].split() == ["-", "Cé", "[k]", "(quoted)", "7.0", "12.5", "-", "-"]
    assert "the column 'Year'" in done.err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEADER + "A,toy,hm,2,k,open\n", OPEN, "`hm_field`"),
        (HEADER + "A,toy,seen,2,k,open\n", ("--metric", "seen", *OPEN[2:]), "`seen_field`"),
        (HEADER + "A,toy,hm_field,1 ± 2,k,open\n", OPEN, "line 2: the value must be a percentage"),
        (ROWS + "A,toy,hm_field,0.415,k,open\n", OPEN, "write 41.5"),
        (HEADER + "A,toy,hm_field,nan,k,open\n", OPEN, "must be a percentage"),
        (HEADER + "A,toy,hm_field,3,k,open\nA,toy,hm_field,2,j,open\n", OPEN, "line 3: an earlier row"),
        (HEADER + ",toy,hm_field,1,k,open\n", OPEN, "no name"),
        ("method,dataset,metric,value\nA,toy,hm_field,1\n", OPEN, "no column 'cite'"),
        (HEADER + "A,toy,hm_field,3,k,\n", OPEN, "which world"),
        (ROWS, (*OPEN, "--output", "papers.csv"), "overwrite one of the inputs"),
        (ROWS, (*OPEN, "--only", "dataset=toy", "--mean"), "several datasets"),
    ],
)
def test_what_is_refused(orch, tmp_path, text, options, message):
    (tmp_path / "papers.csv").write_text(text)
    assert message in " ".join(orch("table", *options).refused().err.split())


def test_the_fields_seen_stands_beside_its_like(tmp_path):
    text = "method,dataset,world,metric,value,cite,evaluator\n"
    (tmp_path / "papers.csv").write_text(text + "A,toy,open,seen,30,,field\nB,toy,open,seen,0.8%,,orch\n")
    only = {"world": "open", "dataset": "toy"}
    table = make_table(metric="seen,seen_field", only=only, published="papers.csv").frame()
    assert table.select("toy Seen", "toy Seen (field)").rows()[-2:] == [(None, 30), (0.8, None)]
