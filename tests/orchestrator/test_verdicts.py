"""What a report concludes, and what `orch fit` and `orch table` do when they are given no option."""

from types import SimpleNamespace

import polars as pl
import pytest

from benchmarks.splits import false_winners
from orchestrator import PrimitiveClassifier
from orchestrator.report.verdicts import marks
from orchestrator.runs.scores import Estimate
from tests.support.command import metrics_of
from tests.support.synthetic import write_sweep

TWO = {"main": {"methods": ["gls_pair", "gde_prim"]}}
ONE = {"main": {"methods": "gls_pair"}}

pytestmark = pytest.mark.usefixtures("stored")


def toy(**keys):
    return {"toy": {"format": "table", "path": "labels.csv", **keys}}


def report(orch, tmp_path, **keys):
    orch("sweep", write_sweep(tmp_path, experiments=TWO, datasets=toy(**keys))).succeeded()
    return " ".join(orch("report").succeeded().out.split())


def test_a_report_says_which_question_its_intervals_answer(orch, tmp_path):
    assert "of these same pairs" in report(orch, tmp_path)
    assert "of these same pairs" in report(orch, tmp_path, resplit=True, unseen_pairs=["a1 o1", "a2 o2"])
    drawn = report(orch, tmp_path, resplit=True, unseen_share=0.4)
    assert "over which pairs were held out" in drawn and "can be named" not in drawn


@pytest.mark.parametrize(("share", "pairs"), [(0.2, "3 unseen pairs"), (0.05, "1 unseen pair")])
def test_too_few_drawn_pairs_name_no_winner(orch, tmp_path, share, pairs):
    text = report(orch, tmp_path, resplit=True, unseen_share=share)
    assert f"No winner can be named from {pairs}" in text and "It wins" not in text
    assert metrics_of(tmp_path)["low"].is_null().all() == (pairs == "1 unseen pair")


def test_equally_good_models_seldom_have_a_winner(tmp_path):
    assert false_winners(tmp_path, 20) <= 2


def test_a_result_that_another_clearly_beats_does_not_share_the_lead():
    class Rival(SimpleNamespace):
        __hash__ = object.__hash__

        def minus(self, other, metric):
            return Estimate(1, 0.5 if (self.name, other.name) == ("steady", "worse") else -1, 2)

    values = {"lucky": 52, "steady": 51, "worse": 50}
    rivals = [Rival(name=name, values={"hm": value}) for name, value in values.items()]
    assert [rival.name for rival in marks(rivals, "hm")] == ["lucky", "steady"]


def test_whitening_is_shrunk_in_every_geometry(orch, tmp_path):
    grid = {"geometry": ["euclidean", "spherical", "hyperbolic"], "whitening": "paper", "methods": "gde_prim"}
    assert not orch("sweep", write_sweep(tmp_path, experiments={"main": grid})).succeeded().err
    assert set(metrics_of(tmp_path)["shrinkage"]) == {0.1}


@pytest.mark.parametrize("split", [None, "train"])
def test_a_fit_uses_every_label_of_a_table_that_keeps_none_for_testing(orch, tmp_path, stored, split):
    table = pl.read_csv("labels.csv").drop("split")
    (table.with_columns(split=pl.lit(split)) if split else table).write_csv("labels.csv")
    assert not orch("fit", write_sweep(tmp_path, experiments=ONE)).succeeded().err
    fitted, vectors = PrimitiveClassifier.load("model.safetensors"), stored["image_embeddings"][::-1]
    expected = PrimitiveClassifier(geometry="euclidean").fit(vectors, table.select("attr", "obj").rows())
    assert fitted.fitted_.seen.sum() == table.n_unique(["attr", "obj"]) and fitted.fitted_.is_calibrated
    assert fitted.predict_proba(vectors) == pytest.approx(expected.predict_proba(vectors), abs=1e-4)


def test_a_fit_can_keep_the_split_that_a_sweep_makes(orch, tmp_path):
    sweep = write_sweep(tmp_path, experiments=ONE, datasets=toy(resplit=True, seed=[0, 1]))

    def seen_pairs(*options):
        orch("fit", sweep, *options).succeeded()
        return int(PrimitiveClassifier.load("model.safetensors").fitted_.seen.sum())

    pairs = pl.read_csv("labels.csv").n_unique(["attr", "obj"])
    assert seen_pairs() == pairs
    assert seen_pairs("--only", "split_seed=1") == seen_pairs("--keep-split", "--set", "datasets.toy.seed=1") < pairs


def test_a_table_always_says_which_method_gave_a_number(orch, tmp_path):
    experiments = {"a": {"methods": "gls_pair"}, "b": {"methods": "gde_prim", "geometry": "spherical"}}
    orch("sweep", write_sweep(tmp_path, experiments=experiments)).succeeded()

    def table(*options):
        return orch("table", "--format", "csv", *options).succeeded().out

    for options in ([], ["--rows", "geometry"], ["--rows", "model", "--columns", "experiment"]):
        assert "GLS-Pair" in table(*options) and "GDE-Prim" in table(*options), options
    assert "GDE-Prim" in table("--rows", "model", "--experiment", "b")
    assert "GDE-Prim" not in table("--rows", "model", "--only", "method=gde_prim")


def test_one_drawn_split_gives_the_worst_group_no_interval(orch, tmp_path):
    experiments = {"main": {"task": "robustness", "methods": ["gls_pair", "gde_prim"]}}
    orch(
        "sweep", write_sweep(tmp_path, experiments=experiments, datasets=toy(resplit=True, unseen_share=0.4))
    ).succeeded()
    assert set(metrics_of(tmp_path).filter(pl.col("low").is_null())["metric"]) == {"worst_group_acc", "gap"}
    assert "No winner can be named" in orch("report").succeeded().out


def test_what_a_fit_or_a_sweep_leaves_unused_is_named(orch, tmp_path):
    sweep = write_sweep(tmp_path, experiments=ONE, datasets=toy(resplit=True, unseen_pairs=["a1 o1"]))
    assert "`unseen_pairs`" in orch("fit", sweep).succeeded().out
    table = pl.read_csv("labels.csv")
    seen = table.join(table.filter(split="train"), on=["attr", "obj"], how="semi")
    pl.concat([seen.filter(split="val"), table.filter(pl.col("split") != "val")]).write_csv("labels.csv")
    assert "Not used of dataset 'toy' in czsl" in orch("sweep", write_sweep(tmp_path, experiments=ONE)).succeeded().out
