"""`orch mistakes`, and figures for a paper."""

import io
import shutil
from collections import Counter

import polars as pl
import pytest
from PIL import Image

from orchestrator import load_run, predictions
from orchestrator.report.figures import charts_of
from orchestrator.runs.scores import scores_of
from tests.support.synthetic import make_labels, write_images, write_sweep


@pytest.fixture(autouse=True)
def run(orch, tmp_path, stored):
    write_images(tmp_path, make_labels())
    models = {"mine": {"encoder": "precomputed", "path": "mine.npz", "display_name": "My <b>$net$"}}
    experiments = {"main": {"methods": ["zs_pair", "gde_pair", "int_prim"]}, "groups": {"task": "robustness"}}
    experiments["few"] = {"methods": "gde_prim", "shots": [1, 2], "seeds": 2}
    orch("sweep", write_sweep(tmp_path, models=models, experiments=experiments)).succeeded()
    return load_run("test")


def test_the_tables_agree_with_the_predictions(orch, run):
    options = ("--experiment", "main", "--only", "method=int_prim", "--against", "method=zs_pair", "--top", 999)
    found = pl.read_csv(
        io.StringIO(orch("mistakes", *options, "--format", "csv").succeeded().out), infer_schema_length=None
    )
    ours, theirs = (predictions(run, experiment="main", method=name).to_dicts() for name in ("int_prim", "zs_pair"))
    for table, kinds in (("attributes", ["attr"]), ("objects", ["obj"]), ("pairs", ["attr", "obj"])):
        taken = [tuple(row[prefix + kind] for prefix in ("", "calibrated_") for kind in kinds) for row in ours]
        rows = found.filter(table=f"Confused {table}").select(
            *kinds, *(f"predicted_{kind}" for kind in kinds), "images"
        )
        assert {row[:-1]: row[-1] for row in rows.rows()} == Counter(
            t for t in taken if t[: len(kinds)] != t[len(kinds) :]
        )
        assert rows["images"].is_sorted(descending=True)
    net = Counter()
    for sign, rows in ((1, ours), (-1, theirs)):
        for row in rows:
            net[row["attr"], row["obj"]] += sign * all(row[k] == row[f"calibrated_{k}"] for k in ("attr", "obj"))
    changes = found.filter(pl.col("table").is_in(["Gains", "Losses"])).select(
        "attr", "obj", pl.col("gained") - pl.col("lost")
    )
    assert {row[:2]: row[2] for row in changes.rows()} == {pair: count for pair, count in net.items() if count} != {}
    surest = found.filter(table="Surest mistakes")
    wrong = {row["image"] for row in ours if any(row[k] != row[f"predicted_{k}"] for k in ("attr", "obj"))}
    assert set(surest["image"]) == wrong and surest["lead"].is_sorted(descending=True)


def test_the_terminal_names_each_result_and_how_to_choose_another(orch):
    out = " ".join(orch("mistakes", "--top", 3).succeeded().out.split())
    assert all(words in out for words in ("--only chooses another", "toy, open world", "toy, robustness", "taken for"))
    assert "the first of 2 splits or seeds" in " ".join(orch("mistakes", "--experiment", "few").succeeded().out.split())
    same = ("--only", "method=zs_pair", "--against", "method=zs_pair")
    assert "no other result" in orch("mistakes", *same).refused().err


def test_any_method_gets_a_contact_sheet_even_if_the_images_have_gone(orch, tmp_path):
    options = ("--experiment", "few", "--only", "shots=1", "--top", 5, "--output", "sheet.html")
    assert not orch("mistakes", *options).succeeded().err
    assert (tmp_path / "sheet.html").read_text().count("data:image/jpeg") == 15
    shutil.rmtree(tmp_path / "images")
    assert "cannot be shown" in orch("mistakes", *options).succeeded().err
    orch("report", "--output", "page.html").succeeded()
    assert all(words in (tmp_path / "page.html").read_text() for words in ("Confused pairs", "Gains", "taken for"))


def test_figures_have_display_names_a_columns_width_and_the_chosen_methods(orch, tmp_path, run):
    only = ["experiment=main", "method=zs_pair,int_prim"]
    figure = charts_of(run, scores_of(run, only=only))[1].draw(3.3)
    assert [text.get_text() for text in figure.legends[0].texts] == ["ZS-Pair", "Int-Prim"]
    assert figure.axes[0].get_title() == "My <b>$net$" and not figure.get_suptitle()
    orch("report", "--figures", "f", "--width", 3.3).succeeded()
    assert {Image.open(path).width for path in tmp_path.glob("f/*.png")} == {660}
