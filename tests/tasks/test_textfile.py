"""Text comes back as it was written, or the line of the byte that prevents that is named."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.errors import InputError
from tasks.textfile import read_text

WESTERN = ["café", "größe", "„weiß“", "ÉTÉ", "niño", "Ø", "£5", "½", "red", "0017.jpg"]
OTHERS = ["猫", "кошка", "🙂", "قط"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


def tables(words):
    rows = st.lists(st.lists(st.sampled_from(words), min_size=3, max_size=3).map(",".join), min_size=1)
    return rows.map(lambda lines: "\n".join(["image,attr,obj", *lines, ""]))


@given(st.tuples(tables(WESTERN + OTHERS), st.sampled_from(UNICODE)) | st.tuples(tables(WESTERN), st.just("cp1252")))
def test_each_encoding_is_recognised(tmp_path_factory, saved):
    (text, encoding), notes = saved, []
    (path := tmp_path_factory.mktemp("text") / "file").write_bytes(text.encode(encoding))
    assert read_text(path, notes) == text and bool(notes) == (encoding == "cp1252" and not text.isascii())


def test_a_byte_that_fits_no_encoding_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "file").write_bytes("für\nit".encode() + b"\x81s")
    with pytest.raises(InputError, match=r"line 2: .*UTF-8"):
        read_text(path)


@pytest.mark.parametrize("word", ["für", "кошка", "猫猫", "\ufeff"])
def test_utf_8_with_a_stray_byte_is_refused(tmp_path, word):
    (path := tmp_path / "file").write_bytes(f"{word}\nit".encode() + b"\x92s")
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        read_text(path)


def test_one_zero_byte_does_not_make_a_file_utf_16(tmp_path):
    (path := tmp_path / "file").write_bytes(b"a.jpg,red,car\n" * 20 + b"\0\n")
    with pytest.raises(InputError, match="not a text file"):
        read_text(path)
