"""Everything that a user gives is used, is named as unused, or stops the run."""

import csv
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.account import Use, unused_lines
from tasks.datasets.table import TableSpec, non_labels
from tasks.errors import InputError
from tests.support.layouts import rows_of
from tests.support.published import HEADER, ROWS, write_csv


def table(path, **keys):
    return TableSpec(format="table", path=str(path), **keys).load()


def write_splits(folder, **names):
    """Write a table without the split's column under each name, with the rows of the splits that it lists."""
    for name, splits in names.items():
        write_csv(folder / f"{name}.csv", [row[:3] for row in ROWS if row[3] in splits.split()], HEADER[:3])
    return folder


def left(manifest):
    return "; ".join(unused_lines(manifest.account, limit=100))


WORDS = st.sampled_from(["extra", "test_ood", "eval", "trainval", "all", "fold", "is_test", "site", "notes", "Split2"])


@given(kind=st.sampled_from(["table", "other table", "column", "key", "worksheet"]), word=WORDS, seed=st.integers(0, 9))
def test_a_stray_input_changes_nothing_and_is_named_or_it_stops_the_run(tmp_path_factory, kind, word, seed):
    folder = write_splits(tmp_path_factory.mktemp("data"), train="train", val="val", test="test")
    clean, keys = table(folder), {}
    assert not left(clean)
    if kind == "table":
        write_csv(folder / f"{word}.csv", [(f"new{seed}.png", "red", "cup")], HEADER[:3])
    elif kind == "other table":
        write_csv(folder / f"{word}.csv", [(seed, seed)], ("price", "stock"))
    elif kind == "column":
        rows = [(*row[:3], n % (seed + 1)) for n, row in enumerate(ROWS) if row[3] == "train"]
        write_csv(folder / "train.csv", rows, (*HEADER[:3], word))
    else:
        keys = {"splits": {word: "test"}} if kind == "key" else {"sheet": (word := "sheet")}
    try:
        found = table(folder, **keys)
    except InputError as error:
        assert word.lower().rstrip("2") in str(error).lower()
    else:
        assert rows_of(found) == rows_of(clean) and word in left(found)


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ({"train": "train", "eval": "test"}, (24, 0, 9)),
        ({"trainval": "train val", "test": "test"}, (33, 0, 9)),
        ({"train_val": "train val", "evaluation": "test"}, (33, 0, 9)),
    ],
)
def test_other_names_of_splits(tmp_path, names, counts):
    labels = table(write_splits(tmp_path, **names)).labels
    assert tuple(len(labels.rows(split)) for split in ("train", "val", "test")) == counts


def test_splits_may_change_places(tmp_path):
    write_splits(tmp_path, train="train", val="val", test="test")
    for splits in ({"val": "test", "test": "unused"}, {"val": "test", "test": "val"}):
        tested = {row[0] for row in rows_of(table(tmp_path, splits=splits)) if row[3] == "test"}
        assert tested == {row[0] for row in ROWS if row[3] == "val"}


@pytest.mark.parametrize("path", ["", "test.csv"])
def test_nothing_is_trained_on_a_table_called_test(tmp_path, path):
    write_splits(tmp_path, test="train val test")
    for keys in ({}, {"seed": 1}):
        with pytest.raises(InputError, match="'test' is a test split"):
            table(tmp_path / path, **keys)
    assert table(tmp_path / path, resplit=True).made_split


@pytest.mark.parametrize("hidden", ["", "-1", None])
def test_val_takes_the_place_of_a_test_split_without_labels(tmp_path, hidden):
    for split in ("train", "val", "test"):
        rows = [(name, len(attr) - 3, obj) for name, attr, obj, own in ROWS if own == split]
        if split == "test":
            rows = [row[:1] if hidden is None else (row[0], hidden, row[2]) for row in rows]
        write_csv(tmp_path / f"{split}.csv", rows, HEADER[: len(rows[0])])
    found = table(tmp_path)
    assert {row[0] for row in rows_of(found) if row[3] == "test"} == {row[0] for row in ROWS if row[3] == "val"}
    assert found.labels.attrs == ("0", "1", "2") and "results are of `val`" in found.warnings[0]
    assert left(found) == "9 rows (the test split has no labels)"


def test_a_misspelt_heading_is_no_hidden_split(tmp_path):
    write_splits(tmp_path, train="train", val="val")
    write_csv(tmp_path / "test.csv", [row[:3] for row in ROWS if row[3] == "test"], ("image", "atr", "obj"))
    with pytest.raises(InputError, match=r"test\.csv, line 1: no column 'attr'"):
        table(tmp_path)


@pytest.mark.parametrize("value", ["", "NaN", "nan", "#N/A", "#REF!", "<NA>", "NULL"])
def test_a_missing_value_is_no_label(tmp_path, value):
    path = write_csv(tmp_path / "t.csv", [*ROWS[:2], ("x.png", value, "cup", "train"), *ROWS[2:]])
    with pytest.raises(InputError, match=r"(?s)skip_unlabelled.*line 4: no attr"):
        table(path).require_attrs("the task czsl")
    with pytest.raises(InputError, match=r"(?s)skip_unlabelled.*line 2: no attr"):
        table(write_csv(tmp_path / "u.csv", [("x.png", value, "cup", "test"), *ROWS]))
    skipping = table(path, skip_unlabelled=True)
    assert rows_of(skipping) == ROWS and left(skipping) == "1 row (`skip_unlabelled` leaves them out)"
    assert not value or value in table(path, labels_as_written=True).labels.attrs


@pytest.mark.parametrize(
    ("cells", "missing"),
    [("-1 0 1 2", "-1"), ("-1.0 0.0 1.0", "-1.0"), ("-1 1", ""), ("-2 -1 0 1", ""), ("-1 cold", ""), ("NA None", "")],
)
def test_minus_one_is_no_label_only_among_codes(cells, missing):
    assert non_labels(cells.split()) == set(missing.split())


@pytest.mark.parametrize(
    ("first", "second", "is_slip"),
    [
        ("red", "red.", True),
        ("red", "'red'", True),
        ("light-blue", "light blue", True),
        ("3", "3.0", True),
        ("A+", "A-", False),
        ("1.5", "15", False),
        (".5", "5", False),
        ("C", "C#", False),
    ],
)
def test_labels_that_differ_by_stray_punctuation(tmp_path, first, second, is_slip):
    path = write_csv(tmp_path / "t.csv", [("1.png", first, "cup", "train"), ("2.png", second, "cup", "test")])
    if is_slip:
        with pytest.raises(InputError, match="only by punctuation"):
            table(path)
    assert set(table(path, labels_as_written=is_slip).labels.attrs) == {first, second}


@pytest.mark.parametrize(
    ("heading", "yes", "no"),
    [("is_valid", "True", "False"), ("isTest", "1", "0"), ("holdout", "yes", "no"), ("is_training_image", "0", "1")],
)
def test_a_yes_or_no_column_that_gives_the_split_is_noticed_and_the_advice_works(tmp_path, heading, yes, no):
    import yaml

    path = write_csv(
        tmp_path / "t.csv", [(*r[:3], yes if r[3] == "test" else no) for r in ROWS], (*HEADER[:3], heading)
    )
    with pytest.raises(InputError, match="looks like the split") as caught:
        table(path)
    keys = yaml.safe_load("\n".join(str(caught.value).split("`")[1:4:2]))
    assert [row[3] == "test" for row in rows_of(table(path, **keys))] == [row[3] == "test" for row in ROWS]


@pytest.mark.parametrize("heading", ["site", "plant", "supplier", "blood_test", "contest", "is_ripe"])
def test_other_columns_are_no_split(tmp_path, heading):
    values = ["0", "1"] if heading != "blood_test" else ["high", "low", "usual"]
    rows = [(*row[:3], values[n % len(values)]) for n, row in enumerate(ROWS)]
    found = table(write_csv(tmp_path / "t.csv", rows, (*HEADER[:3], heading)))
    assert found.made_split and left(found) == f"the column {heading!r}"


def test_names_that_start_again_in_each_splits_folder(tmp_path):
    for split in ("train", "test"):
        rows = [(f"{n}.png", *row[1:3]) for n, row in enumerate(row for row in ROWS if row[3] == split)]
        write_csv(tmp_path / f"{split}.csv", rows, HEADER[:3])
        (tmp_path / split).mkdir()
        for name, *_ in rows:
            (tmp_path / split / name).touch()
    assert all(name.startswith(f"{split}/") for name, _, _, split in rows_of(table(tmp_path)))
    (tmp_path / "0.png").touch()
    with pytest.raises(InputError, match="Put the folder into its paths"):
        table(tmp_path)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_coco_file_is_called_one(tmp_path, indent):
    (tmp_path / "t.json").write_text(json.dumps({"images": [{"id": 1}], "annotations": []}, indent=indent))
    with pytest.raises(InputError, match="one JSON object in COCO's layout"):
        table(tmp_path / "t.json")


def test_the_account_has_every_column_and_the_rows_that_keys_leave_out(tmp_path):
    path = write_csv(tmp_path / "t.csv", [(*row, n % 2, "x") for n, row in enumerate(ROWS)], (*HEADER, "odd", "note"))
    found = table(path, where={"odd": 0}, max_per_pair=2)
    used = [item.name for item in found.account if item.use is Use.USED]
    assert used == ["t.csv", *HEADER, "odd"] and "the column 'note'" in left(found)
    assert len(found.images) + sum(int(item.name) for item in found.account if "row" in item.kind) == len(ROWS)


def test_reading_a_table_takes_a_few_times_its_size_in_memory(tmp_path):
    with (path := tmp_path / "t.csv").open("w", newline="") as file:
        rows = (
            (f"images/{n:08}.jpg", f"colour {n % 20}", f"thing {n % 33}", ("train", "test")[n % 2])
            for n in range(30_000)
        )
        csv.writer(file).writerows([HEADER, *rows])
    table(write_csv(tmp_path / "small.csv"))  # imports what reading needs
    tracemalloc.start()
    try:
        table(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / path.stat().st_size < 6
