"""Tables and Hugging Face datasets, written by the libraries that people write them with."""

import io
import json

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.files import match_names
from tasks.datasets.huggingface import HuggingFaceSpec
from tasks.datasets.table import TableSpec, labels_in
from tasks.errors import InputError
from tests.support.layouts import rows_of
from tests.support.published import HEADER, ROWS, write_csv, write_shards


def table(path, **keys):
    return TableSpec(format="table", path=str(path), **keys).load()


def write_workbook(path):
    """As a person leaves one: a cover sheet, a title above the header, a blank row and padded cells."""
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Labels")
    for row in [["Labels of 2024"], [], ["Image", "Attribute", "Object", "Split", None], *ROWS[:3], []]:
        sheet.append(row)
    for row in ROWS[3:]:
        sheet.append([f" {cell}\N{NO-BREAK SPACE}" for cell in row])
    sheet["H99"].number_format = "0.00"
    book.save(path)


def json_lines(end="\n"):
    return "".join(json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) + end for row in ROWS)


WRITERS = {
    "t.xlsx": write_workbook,
    "t.jsonl": lambda path: path.write_bytes(json_lines().encode()),
    "windows.jsonl": lambda path: path.write_bytes(json_lines("\r\n\r\n").encode("utf-8-sig")),
    "powershell.jsonl": lambda path: path.write_bytes(json_lines("\r\n").encode("utf-16")),
    "t.json": lambda path: pl.DataFrame(ROWS, HEADER, orient="row").write_json(path),
    "t.parquet": lambda path: pl.DataFrame(ROWS, HEADER, orient="row").cast(pl.Categorical).write_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert rows_of(table(tmp_path / name)) == rows_of(table(write_csv(tmp_path / "clean.csv")))


@pytest.mark.parametrize("name", ["t.xlsx", "t.jsonl", "t.parquet"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        table(path)


@pytest.mark.parametrize(
    "written",
    [
        lambda name: name.removesuffix(".png"),
        lambda name: str(int(name.removesuffix(".png"))),
        lambda name: f"/home/someone/data/{name}",
        lambda name: f"C:\\Users\\someone\\data\\{name}",
    ],
)
def test_images_are_found_by_an_id_or_by_another_machines_path(tmp_path, written):
    (tmp_path / "images").mkdir()
    for name, *_ in ROWS:
        (tmp_path / "images" / name).touch()
    path = write_csv(tmp_path / "t.csv", [(written(name), *rest) for name, *rest in ROWS])
    assert list(table(path, images=str(tmp_path / "images")).files) == [name for name, *_ in ROWS]


def test_splits_that_are_numbers(tmp_path):
    def coded(**codes):
        return write_csv(tmp_path / "t.csv", [(*row[:3], codes[row[3]]) for row in ROWS])

    clean = rows_of(table(write_csv(tmp_path / "clean.csv")))
    for first in (0, 1):
        with pytest.raises(InputError, match="unclear which splits"):
            table(coded(train=first, val=first + 1, test=first + 2))
    assert rows_of(table(tmp_path / "t.csv", splits={1: "train", 2: "val", 3: "test"})) == clean


@pytest.mark.parametrize(
    "cell", ['["red", "blue"]', "['red' 'blue']", '{"choices": ["red", "x"]}', "red;blue", "red, x"]
)
def test_a_cell_with_several_labels_is_refused_with_its_line(tmp_path, cell):
    path = write_csv(tmp_path / "t.csv", [*ROWS[:2], ("x.png", cell, "cup", "train"), *ROWS[2:]])
    with pytest.raises(InputError, match=r"(?s)several labels.*line 4"):
        table(path)
    assert cell in table(path, compound_labels=True).labels.attrs


@given(st.lists(st.text("abé -'", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3))
def test_a_printed_list_gives_its_labels(labels):
    for cell in (json.dumps(labels, ensure_ascii=False), repr(labels)):
        assert labels_in([cell])[cell] == labels


def test_where_keeps_rows_by_their_values(tmp_path):
    path = write_csv(tmp_path / "t.csv", [(*row, 2020.0 + n % 2) for n, row in enumerate(ROWS)], (*HEADER, "Year"))
    kept = table(path, where={"year": 2020, "obj": ["CUP", "café"]})
    assert list(kept.images) == [row[0] for row in ROWS[::2] if row[2] != "hat"]
    for where, words in (({"yeer": 2020}, "Did you mean 'Year'"), ({"year": 1999}, "which no row has")):
        with pytest.raises(InputError, match=words):
            table(path, where=where)


def test_a_given_split_takes_no_keys_of_a_made_one(tmp_path):
    path = write_csv(tmp_path / "t.csv", [(*row, n // 2) for n, row in enumerate(ROWS)], (*HEADER, "patient"))
    with pytest.raises(InputError, match="resplit: true"):
        table(path, seed=[0, 1])


def test_a_folder_with_a_table_for_each_split(tmp_path):
    for split in ("train", "val", "test"):
        own = [row[:3] for row in ROWS if row[3] == split]
        write_csv(tmp_path / split / "metadata.csv", own, ("file_name", "attr", "obj"))
    found = HuggingFaceSpec(format="huggingface", path=str(tmp_path)).load()
    assert sorted(rows_of(found)) == sorted((f"{split}/{name}", attr, obj, split) for name, attr, obj, split in ROWS)
    with pytest.raises(InputError, match="only one split"):
        table(tmp_path / "train/metadata.csv")


def test_shards_give_class_names_and_their_images(tmp_path):
    images = write_shards(tmp_path / "set")
    found = HuggingFaceSpec(format="huggingface", path=str(tmp_path / "set")).load()
    assert sorted(rows_of(found)) == sorted(ROWS)
    found.packed.unpack(tmp_path / "out")
    assert {
        name: (tmp_path / "out" / file).read_bytes() for name, file in zip(found.images, found.files, strict=True)
    } == images
    (tmp_path / "set/data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="1 shards of the 2"):
        HuggingFaceSpec(format="huggingface", path=str(tmp_path / "set")).load()


def test_a_list_column_of_parquet_is_refused(tmp_path):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    columns["attr"] = [[attr, "old"][: 1 + (n == 4)] for n, attr in enumerate(columns["attr"])]
    pq.write_table(pa.table(columns), file := io.BytesIO())
    (tmp_path / "t.parquet").write_bytes(file.getvalue())
    with pytest.raises(InputError, match=r"(?s)several labels.*row 5"):
        table(tmp_path / "t.parquet")


def test_names_match_by_their_endings_only_where_that_is_unambiguous():
    assert match_names(["a/1.jpg", "b/2"], {"/x/a/1.jpg", "/x/b/2.png", "/x/c/1.jpg"}) == {
        "a/1.jpg": "/x/a/1.jpg",
        "b/2": "/x/b/2.png",
    }
    assert match_names(["1.jpg"], {"a/1.jpg", "b/1.jpg"}) == match_names(["a/1.jpg", "b/1.jpg"], {"1.jpg"}) == {}


def test_a_rows_own_split_wins_over_its_files_name_and_tables_are_merged_only_on_request(tmp_path):
    write_csv(tmp_path / "train.csv", [row for row in ROWS if row[3] != "test"])
    tested = [row for row in ROWS if row[3] == "test"]
    write_csv(tmp_path / "test.csv", tested[:1])
    write_csv(tmp_path / "test_ood.csv", tested[1:])
    with pytest.raises(InputError, match="'test_ood' would join 'test'"):
        table(tmp_path)
    assert len(table(tmp_path, splits={"test_ood": "unused"}).labels.rows("test")) == 1
    manifest = table(tmp_path, splits={"test_ood": "test"})
    assert len(manifest.labels.rows("test")) == len(tested)
    assert len(manifest.labels.rows("val")) == sum(row[3] == "val" for row in ROWS) > 0
    (followed,) = manifest.warnings
    assert "train.csv: some rows name another split" in followed


def test_a_group_is_the_same_however_it_is_spelled(tmp_path):
    spellings = ["P1", "p1", "007", "7.0", "7"]
    rows = [(*row, spellings[number % 5]) for number, row in enumerate(ROWS)]
    manifest = table(write_csv(tmp_path / "labels.csv", rows, (*HEADER, "patient")), columns={"group": "patient"})
    assert set(manifest.table["group"]) == {"p1", "7"}


def test_where_names_the_values_that_it_narrowly_misses(tmp_path):
    rows = [(*row, "Summer." if number == 1 else "summer") for number, row in enumerate(ROWS)]
    manifest = table(write_csv(tmp_path / "labels.csv", rows, (*HEADER, "season")), where={"season": "summer"})
    assert len(manifest.images) == len(ROWS) - 1 and "'Summer.'" in manifest.warnings[0]
