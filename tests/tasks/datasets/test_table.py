import csv
import gzip
import io

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.table import TableSpec
from tasks.errors import InputError
from tests.support.layouts import rows_of

PLAIN = "image,attr,obj,split\na/1.jpg,NA,007,train\na/2.jpg,café,None,val\na/3.jpg,NA,None,test\n"
ROWS = [("a/1.jpg", "NA", "007", "train"), ("a/2.jpg", "café", "None", "val"), ("a/3.jpg", "NA", "None", "test")]


def load(folder, content, **keys):
    path = folder / "labels.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return TableSpec(format="table", path=path, **keys).load()


VARIANTS = {
    "plain": PLAIN,
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces around values": PLAIN.replace(",", " , "),
    "windows line ends": PLAIN.replace("\n", "\r\n"),
    "old mac line ends": PLAIN.replace("\n", "\r"),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "windows encoding": PLAIN.encode("cp1252"),
    "gzipped": gzip.compress(PLAIN.encode()),
    "a code fence": f"```csv\n{PLAIN}```\n",
    "a title": "My labels, final\n\n" + PLAIN,
    "a title with the headings' words": "Image set with attribute and object labels by split\n" + PLAIN,
    "R's row numbers": "".join(
        f"{n or ''} {line}\n".lstrip() for n, line in enumerate(PLAIN.replace(",", " ").split("\n")[:-1])
    ),
    "a separator hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "empty rows": PLAIN.replace("\n", "\n,,,\n\n"),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(PLAIN.splitlines())),
    "other headings": PLAIN.replace("image,attr,obj,split", "File Name, Attribute ,OBJECT,Split"),
    "other split names": PLAIN.replace("val", "Validation").replace("train", "TRAIN"),
    "backslashes": PLAIN.replace("a/", ".\\a\\"),
    "a repeated header": PLAIN.replace("a/3", "image,attr,obj,split\na/3"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it(tmp_path, variant):
    assert rows_of(load(tmp_path, VARIANTS[variant])) == ROWS


def test_parquet(tmp_path):
    file = io.BytesIO()
    pl.DataFrame(ROWS, schema=["image", "attr", "obj", "split"], orient="row").write_parquet(file)
    assert rows_of(load(tmp_path, file.getvalue())) == ROWS


def test_columns_may_have_other_names(tmp_path):
    assert rows_of(load(tmp_path, PLAIN.replace("attr", "state"), columns={"attr": "state"})) == ROWS


def test_labels_that_differ_in_case_are_one_with_a_warning(tmp_path):
    manifest = load(tmp_path, PLAIN + "a/4.jpg,na,007,test\n")
    assert manifest.labels.attrs == ("NA", "café")
    assert "'na' as 'NA'" in manifest.warnings[0]


@given(
    label=st.text('ab,;"|\t=é漢 #', min_size=1, max_size=8).map(lambda text: " ".join(text.split())).filter(bool),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_any_label_survives_a_csv_writer(tmp_path_factory, label, separator, encoding, quoting):
    rows, text = [("1.jpg", label, "x", "train"), ("2.jpg", "y", label, "test")], io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("image", "attr", "obj", "split"), *rows])
    assert rows_of(load(tmp_path_factory.mktemp("table"), text.getvalue().encode(encoding))) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the table is empty"),
        (PLAIN.replace("attr", "atr"), "line 1: no column 'attr'.*Did you mean 'atr'"),
        (PLAIN.replace("val", "tset"), "line 3: unknown split 'tset'. Did you mean 'test'"),
        (PLAIN.replace("a/3", "./a/1"), "one split only.*\n.*a/1.jpg: train on line 2, test on line 4"),
        (PLAIN.replace("train", "val"), "no training images"),
        (PLAIN.replace("test", "val"), "no test images"),
        (PLAIN.replace("café", ""), "\n  line 3: no attr"),
        (PLAIN.replace("café", "red, ripe"), "line 3: 5 values under 4 headings"),
        (PLAIN.replace("café", '"café'), "line 3: a value runs over several lines"),
        (PLAIN.replace("split\n", "split,obj\n"), "could each be 'obj'"),
        (PLAIN.replace("split", "splt"), "the column 'splt' looks like the split"),
        (PLAIN.replace("split", "usage"), "'usage' looks like the split.*seed"),
        (b"PK\x03\x04...", "Excel workbook"),
        ('# exported\n{"image": "a.jpg", "attr": "red"}\n', "line 1: this is not valid JSON"),
        ("<!DOCTYPE html><html>", "web page"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"(?s)labels.csv.*{message}"):
        load(tmp_path, content)
