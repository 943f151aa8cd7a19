"""An image has one pair, one file, one group and one side of the split."""

from urllib.parse import quote

import pytest

from tasks.datasets.files import match_names
from tasks.datasets.table import TableSpec
from tasks.errors import InputError
from tests.support.layouts import rows_of
from tests.support.published import HEADER, ROWS, write_csv


def table(path, **keys):
    return TableSpec(format="table", path=str(path), **keys).load()


def with_column(folder, heading, value, *, has_split=False):
    width = 4 if has_split else 3
    rows = [(*row[:width], value(number)) for number, row in enumerate(ROWS)]
    return write_csv(folder / "t.csv", rows, (*HEADER[:width], heading))


@pytest.mark.parametrize(("heading", "advice"), [("annotator", "`where`"), ("xmin", "boxes"), ("bbox", "boxes")])
def test_rows_that_give_one_image_different_labels_are_named(tmp_path, heading, advice):
    rows = [*((*row, 1) for row in ROWS), (ROWS[0][0], "red", "hat", "train", 2)]
    with pytest.raises(InputError, match=rf"(?s){advice}.*000\.png: 'red cup' on line 2, 'red hat' on line 44"):
        table(write_csv(tmp_path / "t.csv", rows, (*HEADER, heading)))
    assert rows_of(table(tmp_path / "t.csv", where={heading: 1})) == ROWS


def test_two_spellings_of_one_file_cannot_give_it_different_labels(tmp_path):
    (tmp_path / "000.png").touch()
    rows = [*ROWS, (str(tmp_path / "000.png"), "red", "hat", "train")]
    with pytest.raises(InputError, match=r"(?s)different labels.*line 2.*line 44"):
        table(write_csv(tmp_path / "t.csv", rows))


@pytest.mark.parametrize("missing", ["", "N/A", "NaN", "NA", "null", "unknown", "-1"])
def test_a_missing_group_is_no_group(tmp_path, missing):
    path = with_column(tmp_path, "patient", lambda n: missing if n % 2 else f"p{n}", has_split=True)
    found = table(path, columns={"group": "patient"})
    assert found.labels.groups is None and found.table["group"].null_count() == len(ROWS) // 2


@pytest.mark.parametrize(("heading", "start"), [("PatientID", ""), ("product_id", ""), ("sku", ""), ("who", "P0")])
def test_a_column_of_ids_is_asked_about_before_a_split_is_made(tmp_path, heading, start):
    path = with_column(tmp_path, heading, lambda n: f"{start}{n // 2}")
    with pytest.raises(InputError, match=f"group: {heading}"):
        table(path)
    assert table(path, columns={"group": None}).labels.groups is None
    assert len(set(table(path, columns={"group": heading}).labels.groups)) == len(ROWS) // 2
    assert rows_of(table(with_column(tmp_path, heading, lambda n: f"{start}{n // 2}", has_split=True))) == ROWS
    assert table(with_column(tmp_path, heading, lambda n: f"{start}{n}")).made_split  # one id for each image


@pytest.mark.parametrize("side", ["train", "val"])
def test_no_row_of_a_test_table_is_trained_or_tuned_on(tmp_path, side):
    write_csv(tmp_path / "train.csv", [row for row in ROWS if row[3] == "train"])
    write_csv(tmp_path / "test.csv", [("x.png", "red", "hat", side), *(row for row in ROWS if row[3] == "test")])
    with pytest.raises(InputError, match=r"(?s)test split.*test\.csv, line 2"):
        table(tmp_path)
    assert ("x.png", "red", "hat", side) in rows_of(table(tmp_path, accept_leaks=True))


@pytest.mark.parametrize("name", ["blood_test.csv", "test_tubes.csv", "crash-test-photos.csv"])
def test_a_lone_table_may_have_the_word_test_in_its_name(tmp_path, name):
    assert table(write_csv(tmp_path / name, [row[:3] for row in ROWS], HEADER[:3])).made_split
    assert rows_of(table(write_csv(tmp_path / name))) == ROWS


def test_minus_one_is_not_nearly_one(tmp_path):
    rows = [(name, n % 4 - 1, obj, split) for n, (name, _, obj, split) in enumerate(ROWS)]
    found = table(write_csv(tmp_path / "t.csv", rows), where={"attr": [0, 1, 2]})
    assert found.labels.attrs == ("0", "1", "2") and not found.warnings


@pytest.mark.parametrize("url", ["{}", "/data/local-files/?d={}", "https://example.org/bucket/{}?signed=1"])
def test_percent_encoded_paths_are_found_unless_a_file_has_that_very_name(tmp_path, url):
    files = ["photos/a 1.png", "photos/é.png", "photos/plain.png", "photos/b%201.png"]
    (tmp_path / "photos").mkdir()
    for file in [*files, "photos/b 1.png"]:
        (tmp_path / file).touch()
    names = [*(url.format(quote(file)) for file in files[:3]), files[3]]
    rows = [(name, "red", "cup", ("train", "test")[n % 2]) for n, name in enumerate(names)]
    assert table(write_csv(tmp_path / "t.csv", rows)).files == files
    assert match_names([*map(quote, files[:3]), files[3]], files) == dict(
        zip([*map(quote, files[:3]), files[3]], files, strict=True)
    )
