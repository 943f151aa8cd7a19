"""Scores that were computed elsewhere: as a model of a sweep, and through `evaluate`."""

import subprocess
import sys
import tracemalloc

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, evaluate, load_run, make_table
from tasks.encoders.precomputed import ScoreFile
from tests.support.command import metrics_of, record_of
from tests.support.given import cosine_arrays, write_scores_sweep
from tests.support.synthetic import make_labels, write_sweep

BOTH = {"world": ["open", "closed"], "top_k": 2}


@pytest.fixture
def arrays(tmp_path, stored):
    return cosine_arrays(tmp_path / "labels.csv", tmp_path / "mine.npz")


def values_of(folder, method, names=("value", "low", "high")):
    rows = metrics_of(folder).filter(method=method).select("task", "world", "metric", *names).rows()
    return {(*row[:3], name): value for row in rows for name, value in zip(names, row[3:], strict=True)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_shuffled_cosines_give_the_numbers_of_zs_pair(orch, tmp_path, arrays, monkeypatch, save, order):
    monkeypatch.setattr("tasks.encoders.precomputed._BLOCK", 200)
    save(tmp_path / "ours.npz", **arrays | {"scores": np.asarray(arrays["scores"], order=order), "epoch": 3})
    done = orch(
        "sweep", write_scores_sweep(tmp_path, {"main": BOTH | {"methods": "zs_pair"}}, cosines=True)
    ).succeeded()
    assert values_of(tmp_path, "scores") == pytest.approx(values_of(tmp_path, "zs_pair"), abs=1e-3)
    assert "the array 'epoch'" in done.out and "in neither `test` nor `val`" in done.out
    assert "0 computed, 2 cached" in orch("sweep", "sweep.yaml").succeeded().out


def test_on_the_fashion_photographs(orch, tmp_path, reference):
    table, vectors = (reference / "data/fashion" / name for name in ("labels.csv", "siglip-b.npz"))
    np.savez(tmp_path / "ours.npz", **cosine_arrays(table, vectors))
    scores = {"encoder": "scores", "path": "ours.npz"}
    models = {
        "siglip": {"encoder": "precomputed", "path": str(vectors)},
        "plain": scores,
        "ours": scores | {"cosines": True},
    }
    datasets = {"fashion": {"format": "table", "path": str(table)}}
    main = {"methods": "zs_pair", "world": ["open", "closed"]}
    orch("sweep", write_sweep(tmp_path, models=models, datasets=datasets, experiments={"main": main})).succeeded()
    found = metrics_of(tmp_path).pivot("model", index=["world", "metric"], values="value")
    assert len(found) == 28 and found["ours"].to_list() == pytest.approx(found["siglip"].to_list(), abs=1e-3)
    found = found.filter(~pl.col("metric").is_in(["hm", "auc"]))
    assert found["plain"].to_list() == pytest.approx(found["siglip"].to_list(), abs=1e-3)


def test_separate_scores_give_the_numbers_of_zs_prim_in_both_tasks(orch, tmp_path, arrays):
    np.savez(tmp_path / "ours.npz", **cosine_arrays(tmp_path / "labels.csv", tmp_path / "mine.npz", separate=True))
    experiments = {"main": BOTH | {"methods": "zs_prim"}, "groups": {"task": "robustness", "methods": "zs_prim"}}
    experiments["structure"] = {"task": "analysis"}
    done = orch("sweep", write_scores_sweep(tmp_path, experiments, cosines=True)).succeeded()
    assert values_of(tmp_path, "scores") == pytest.approx(values_of(tmp_path, "zs_prim"), abs=1e-3)
    assert "analysis for ours (the model has scores, and no embeddings)" in done.out


@pytest.mark.slow
def test_it_is_compared_with_other_cells_and_never_called_zero_shot(orch, tmp_path, arrays):
    is_tested = np.isin(arrays["images"], pl.read_csv(tmp_path / "labels.csv").filter(split="test")["image"])
    np.savez(tmp_path / "ours.npz", **arrays | {name: arrays[name][is_tested] for name in ("images", "scores")})
    main = {"methods": "gde_pair", "whitening": ["none", "paper"], "weighting": ["uniform", "sample"]}
    orch(
        "sweep", write_scores_sweep(tmp_path, {"main": main, "groups": {"task": "robustness", "methods": "int_prim"}})
    ).succeeded()
    assert values_of(tmp_path, "scores")["czsl", "open", "hm_val", "value"] is None
    report = orch("report", "--full", "--figures", "figures").succeeded().out
    assert "zero-shot" not in report and "behind by" in report and "no winner can be named" not in report
    table = orch("table", "--experiment", "main", "--only", "whitening=paper", "--only", "weighting=sample").succeeded()
    assert "Our net" in table.out and "GDE-Pair" in table.out and len(table.out.splitlines()) == 4
    assert "has scores, and no embeddings" in orch("embed", "sweep.yaml", "--output", "vectors").succeeded().out
    assert "nothing to fit" in orch("fit", "sweep.yaml", "--only", "model=ours").refused().err
    assert orch("report", "--output", "page.html", "--against", "paper").status == 0
    assert load_run("test").table("groups").filter(model="ours").height


@pytest.mark.slow
def test_a_sweep_of_scores_alone_needs_no_methods_and_notices_a_new_file(orch, tmp_path, arrays):
    sweep, found = write_sweep(tmp_path, models={"ours": {"encoder": "scores", "path": "{dataset}.npz"}}), []
    assert "1 cell" in orch("sweep", sweep, "--dry-run").succeeded().out
    for sign in (1, -1):
        np.savez(tmp_path / "toy.npz", **arrays | {"scores": sign * arrays["scores"]})
        assert "1 computed" in orch("sweep", sweep).succeeded().out
        found.append(values_of(tmp_path, "scores")["czsl", "open", "pair_acc", "value"])
    assert found[0] > 20 > found[1] and record_of(tmp_path)["weights"][0]["revision"].startswith("sha256:")
    assert orch("report", "--output", "page.html").status == orch("doctor", sweep).status == 0
    seeds = ("--set", "datasets.toy.resplit=true", "--set", "datasets.toy.seed=[0, 1]")
    assert "trained on one split" in orch("sweep", sweep, *seeds).refused().err


def without(arrays, split, table):
    row = np.flatnonzero(arrays["images"] == table.filter(split=split)["image"][0])
    return {name: np.delete(arrays[name], row, axis=0) for name in ("images", "scores")}


def renamed(pairs, *names):
    return np.array([names, *pairs[1:].tolist()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, t: without(a, "test", t), "no scores of 1 `test` image"),
        (lambda a, t: without(a, "val", t), "no scores of 1 `val` image"),
        (
            lambda a, t: {"pairs": a["pairs"][1:], "scores": a["scores"][:, 1:]},
            "no scores of 1 pair. In the open world",
        ),
        (
            lambda a, t: {"scores": np.where((a["pairs"] == ["a1", "o2"]).all(1), np.nan, a["scores"])},
            "'a1 o2' for 'images/",
        ),
        (lambda a, t: {"scores": a["scores"] * np.inf}, "is inf"),
        (lambda a, t: {"scores": a["scores"].T}, "`scores` must be numbers of shape"),
        (lambda a, t: {"scores": a["scores"].astype(object)}, "`scores` must be numbers of shape"),
        (lambda a, t: {"pairs": a["pairs"].astype(object)}, "pickled"),
        (lambda a, t: {"pairs": a["pairs"][:, 0]}, "an attribute and an object for each column"),
        (lambda a, t: {"pairs": renamed(a["pairs"], "a11", "o1")}, "no attribute 'a11'. Did you mean 'a1'?"),
        (lambda a, t: {"pairs": renamed(a["pairs"], *a["pairs"][1])}, "twice"),
        (lambda a, t: {"images": np.repeat(a["images"][::2], 2)}, "twice. Keep one row"),
        (lambda a, t: {"attr_scores": a["scores"]}, "of pairs and of concepts"),
        (lambda a, t: {"format_version": 2}, "Upgrade orch"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(orch, tmp_path, arrays, change, message):
    np.savez(tmp_path / "ours.npz", **arrays | change(arrays, pl.read_csv(tmp_path / "labels.csv")))
    assert message in " ".join(orch("sweep", write_scores_sweep(tmp_path, {"main": {}})).refused().err.split())


def test_the_file_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.encoders.precomputed._BLOCK", 1 << 14)
    np.savez(
        file := tmp_path / "x.npz", images=np.arange(2000), pairs=np.full((500, 2), "a"), scores=np.ones((2000, 500))
    )
    tracemalloc.start()
    total = sum(block["pair"].sum() for _, block in ScoreFile(file).blocks())
    assert tracemalloc.get_traced_memory()[1] < 2_000_000 and total == 1_000_000
    tracemalloc.stop()


def test_the_call_gives_the_sweeps_numbers_for_arrays_tensors_and_batches(orch, tmp_path, arrays):
    np.savez(tmp_path / "ours.npz", **arrays)
    orch("sweep", write_scores_sweep(tmp_path, {"main": BOTH}), "--only", "model=ours").succeeded()
    table, rows = pl.read_csv(tmp_path / "labels.csv"), {name: row for row, name in enumerate(arrays["images"])}
    (test, labels), val, (_, seen) = (
        (arrays["scores"][[rows[name] for name in part["image"]]], part.select("attr", "obj"))
        for part in (table.filter(split=split) for split in ("test", "val", "train"))
    )
    columns = torch.tensor([arrays["pairs"].tolist().index(list(pair)) for pair in labels.rows()])
    tensor, expected = torch.tensor(test, requires_grad=True), values_of(tmp_path, "scores")
    for world in ("open", "closed"):
        known = {"pairs": arrays["pairs"], "seen": set(seen.rows()), "world": world, "top_k": 2, "val": val}
        found = evaluate(test, labels, **known, intervals=True)
        assert found == {name: expected["czsl", world, name, "value"] for name in found} and len(found) == 28
        assert found.intervals["hm_field"] == [expected["czsl", world, "hm_field", end] for end in ("low", "high")]
        for scores in (tensor, test.tolist(), tensor.split(7), iter(np.array_split(test, 3))):
            assert evaluate(scores, columns, **known) == found
    assert tensor.detach().equal(torch.tensor(test))


def field_metrics(scores, true, is_seen):
    """The field's protocol, straight from its definition."""

    def accuracies(bias):
        right = (scores + bias * ~is_seen).argmax(axis=1) == true
        return right[is_seen[true]].mean(), right[~is_seen[true]].mean()

    won = ~is_seen[true] & ((scores + 1e3 * ~is_seen).argmax(axis=1) == true)
    gaps = np.sort((scores[:, is_seen].max(axis=1) - scores[np.arange(len(true)), true])[won]) - 1e-4
    seen, unseen = np.array([accuracies(bias) for bias in [*gaps[:: max(len(gaps) // 20, 1)], 1e3]]).T
    return 100 * (2 * seen * unseen / np.maximum(seen + unseen, 1e-12)).max(), 100 * np.trapezoid(seen, unseen)


@given(st.integers(0, 10_000))
def test_any_scores_get_the_fields_metrics_whether_joint_or_separate(seed):
    labels, random = make_labels(seed, attrs=6, objs=8), np.random.default_rng(seed)
    true, is_seen = labels.pairs_of("test"), labels.mask("train").ravel()
    parts = [
        random.normal(size=(len(true), count)) + 2 * np.eye(count)[numbers]
        for count, numbers in zip(labels.shape, labels.shape.split(true), strict=True)
    ]
    scores, pairs = (
        (parts[0][:, :, None] + parts[1][:, None]).reshape(len(true), -1),
        np.array([*map(labels.names_of, range(48))]),
    )
    found = evaluate(scores, true, pairs=pairs, seen=pairs[is_seen])
    assert (found["hm_field"], found["auc_field"]) == pytest.approx(field_metrics(scores, true, is_seen))
    batches = [(parts[0][rows], parts[1][rows]) for rows in (slice(9), slice(9, None))]
    for separate in (tuple(parts), [part.tolist() for part in parts], batches, iter(batches)):
        numbers = np.column_stack(labels.shape.split(true))
        again = evaluate(
            separate,
            numbers if separate is batches else pairs[true],
            attrs=labels.attrs,
            objs=labels.objs,
            seen=pairs[is_seen],
        )
        assert again == pytest.approx(found)


PAIRS = [("red", "cup"), ("red", "hat"), ("old", "cup"), ("old", "hat")]
CONCEPTS = {"pairs": None, "attrs": ["red", "old"], "objs": ["cup", "hat"], "labels": PAIRS}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": np.eye(4)[:3]}, "3 rows of scores for 4 labels"),
        ({"scores": [np.eye(4)] * 2}, "more rows"),
        ({"scores": np.eye(4)[:, :3]}, r"shape \(4, 4\)"),
        ({"scores": np.diag([1, 1, np.nan, 1])}, "'old cup' for row 2 is nan"),
        ({"scores": 3}, "expected an array"),
        ({"scores": [0.5] * 4}, "expected an array"),
        ({"pairs": set(PAIRS)}, "not a set"),
        ({"pairs": dict.fromkeys(PAIRS)}, "not a dict"),
        ({"val": np.eye(4)}, "`val` must be a tuple"),
        (CONCEPTS | {"scores": (torch.rand(4, 2).bfloat16().softmax(1), np.zeros((4, 2)))}, "logarithms"),
        ({"labels": [0, 1, 2, 4]}, "from 0 to 3"),
        ({"labels": ["red cup"] * 4}, "an attribute and an object in each row"),
        ({"seen": [("Red", "cup")]}, "`seen` has 'Red'.*'red'"),
        ({"labels": [(0, 0), (0, 1), (1, 0), (1, 1)]}, "`labels` has '0'.*`attrs` and `objs`"),
        (CONCEPTS | {"labels": [(0, 0), (0, 1), (1, 0), (1, -1)]}, "from 0 to 1"),
        (CONCEPTS | {"attrs": [1, 0], "objs": [0, 1], "seen": [(0, 0)], "labels": np.eye(2, dtype=int)}, "or places"),
        ({"scores": dict(zip(PAIRS[:3], np.eye(4), strict=False))}, "no column for .*old.*hat"),
        ({"scores": [[1, 2, 3, 4], [1, 2]]}, "matrix"),
        ({"world": "opne"}, "Did you mean 'open'"),
        ({"top_k": 0}, "top_k"),
        ({"pairs": None}, "say what the columns"),
        (CONCEPTS | {"scores": (np.full((4, 2), 0.5), np.zeros((4, 2)))}, "logarithms"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"scores": np.eye(4), "labels": [0, 1, 2, 3], "pairs": PAIRS, "seen": PAIRS[:3]} | change)


@pytest.mark.parametrize("seed", range(4))
def test_ids_dicts_and_tensors_give_the_numbers_of_names_and_an_array(seed):
    random = np.random.default_rng(seed)
    attrs, objs = random.permutation(["cut", "raw", "ripe"]), random.permutation(["fig", "leek", "pear", "plum"])
    ids = random.permutation(list(np.ndindex(3, 4)))
    pairs, true = [(attrs[a], objs[o]) for a, o in ids], np.arange(60) % 12
    scores = random.normal(size=(60, 12)) + 2 * np.eye(12)[true]
    plain = {"scores": scores, "labels": [pairs[column] for column in true], "pairs": pairs, "seen": pairs[:8]}
    tensor, names = torch.tensor(scores, requires_grad=True) * 1, {"attrs": attrs, "objs": objs}
    columns = dict(reversed(list(zip(pairs, tensor.T, strict=True))))
    grades = ids + 10  # integers that are names, and cannot be places
    for change in (
        {"scores": columns, "labels": true},
        {"scores": columns, "pairs": None},
        {"scores": ({pair: column[rows] for pair, column in columns.items()} for rows in (slice(7), slice(7, None)))},
        {"scores": list(tensor)},
        names | {"labels": tuple(torch.tensor(ids[true]).T)},
        names | {"labels": ids[true], "pairs": torch.tensor(ids), "seen": ids[:8]},
        {"labels": ids[true], "pairs": ids, "seen": ids[:8]},
        {"labels": grades[true], "pairs": grades, "seen": grades[:8], "attrs": [12, 10, 11], "objs": range(10, 14)},
    ):
        assert evaluate(**plain | change) == evaluate(**plain), list(change)


@pytest.mark.slow
def test_a_stream_of_batches_does_not_pile_up_in_memory():
    script = """
import resource, numpy as np, torch
from orchestrator import evaluate
pairs, peaks = list(np.ndindex(115, 245)), []
def batches():
    for _ in range(60):
        yield torch.rand(256, len(pairs)).half()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
evaluate(batches(), np.arange(60 * 256), pairs=pairs, seen=pairs[::20])
print(peaks[-1] - peaks[9])
"""
    assert int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 200


def test_a_generator_runs_as_its_caller_would_run_it():
    def batches():
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        yield torch.eye(4)

    assert evaluate(batches(), PAIRS, pairs=PAIRS, seen=PAIRS[:3])["hm_exact"] == 100


def test_two_models_scores_keep_their_own_names(orch, tmp_path, arrays):
    np.savez(tmp_path / "ours.npz", **arrays)
    np.savez(tmp_path / "worse.npz", **arrays | {"scores": -arrays["scores"]})
    sweep = write_scores_sweep(tmp_path, {"main": {"methods": "int_prim"}})
    orch("sweep", sweep, "--set", "models.worse={encoder: scores, path: worse.npz}").succeeded()
    ours, worse = metrics_of(tmp_path).filter(method="scores", metric="seen")["value"]
    rows = make_table(rows="model", columns="method", metric="seen").frame().rows()
    assert rows[1:] == [("Our net", None, ours, None), ("worse", None, None, worse)]
    assert make_table(rows="method", metric="seen").frame()["Method"].to_list() == ["Int-Prim", "Our net", "worse"]
    assert "against Our net" in orch("mistakes", "--only", "method=int_prim", "--against", "model=ours").succeeded().out
