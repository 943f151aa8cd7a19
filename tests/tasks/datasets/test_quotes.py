"""A stray quote in a table never costs a row in silence."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.sheet import SheetReader
from tasks.errors import InputError

COLUMNS = ["image", "attr", "obj", "split"]


def rows_with(notes, place):
    rows = [COLUMNS, *([f"{n}.jpg", f"a{n % 2}", f"o{n % 3}", "train"] for n in range(len(notes)))]
    return [[*row[:place], note, *row[place:]] for row, note in zip(rows, ["note", *notes], strict=True)]


def read(folder, text):
    (path := folder / "labels.csv").write_text(text)
    return SheetReader(path, dict.fromkeys(COLUMNS, ())).read().rows


@given(
    st.lists(st.sampled_from(["plain", "", '"open', 'a 12"', '"shut"', '"']), min_size=2, max_size=8), st.integers(0, 4)
)
def test_every_row_is_read_or_a_line_is_named(tmp_path_factory, notes, place):
    text = "".join(",".join(row) + "\n" for row in rows_with(notes, place))
    try:
        assert len(read(tmp_path_factory.mktemp("table"), text)) == len(notes)
    except InputError as error:
        assert ", line " in str(error) and any(note in ('"open', '"') for note in notes)


def test_the_line_is_that_of_the_quote(tmp_path):
    text = "".join(",".join(row) + "\n" for row in rows_with(["x"] * 19 + ['"open'] + ["x"] * 8, 4))
    with pytest.raises(InputError, match="line 21: a value runs over several lines"):
        read(tmp_path, text)


def test_an_open_quote_in_the_header_is_refused(tmp_path):
    text = "".join(",".join(row) + "\n" for row in rows_with(["x", "x", '"a, b"', "x"], 4)).replace("note", '"note')
    with pytest.raises(InputError, match="line 1: a value runs over several lines"):
        read(tmp_path, text)


@pytest.mark.parametrize("place", range(5))
def test_a_caption_may_run_over_several_lines(tmp_path, place):
    notes = [
        "plain",
        'red, ripe, "sliced", wet, cold, fresh.\n\nOne, two, three, four, five.\nThe end',
        "A car\nTags: a, a0, b, c, d, e",
    ]
    csv.writer(text := io.StringIO()).writerows(rows_with(notes, place))
    assert len(read(tmp_path, text.getvalue())) == 3
