"""Reading the table formats whose values have types (Parquet, Excel and JSON Lines) as rows of text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from tasks.errors import InputError, first_line

Row = tuple[str, list[str]]  # a row's location in the file, such as `line 7`, and its values


def as_text(value: Any) -> str:
    """Return a cell's value as a person would type it. A list or a mapping becomes JSON."""
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def json_rows(path: Path, text: str) -> list[Row]:
    """Return the header and the rows of a JSON Lines file, or of a JSON list of objects."""
    decoder, records, number = json.JSONDecoder(), [], 1
    try:
        if text.lstrip().startswith("["):
            records = [(f"entry {n}", record) for n, record in enumerate(decoder.decode(text), start=1)]
        else:
            for number, line in enumerate(text.split("\n"), start=1):
                if line.strip():
                    records.append((f"line {number}", decoder.decode(line)))
    except (json.JSONDecodeError, RecursionError) as error:
        line_number, cause = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "nested too deep")
        raise InputError(f"{path}, line {line_number}: this is not valid JSON ({cause}). Correct it.") from None
    if place := next((place for place, record in records if not isinstance(record, dict)), None):
        raise InputError(f'{path}, {place}: expected an object, as in {{"image": "a.jpg", "attr": "red", ...}}.')
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return [("keys", header), *((place, [as_text(record.get(key)) for key in header]) for place, record in records)]


def worksheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible worksheet of an `.xlsx` file, by name. A formula gives its saved result."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs record too small a size, which would hide rows
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield f"row {number}", list(map(as_text, values))

    try:
        # The library warns about styles and data validation, which do not matter here.
        with path.open("rb") as file, catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: list(rows(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # the zip and XML readers each raise errors of their own
        raise InputError(
            f"{path}: this is a zip archive, but no whole Excel workbook ({first_line(error)}). Unpack it, or save it "
            "as .xlsx or as CSV."
        ) from None


def parquet_rows(path: Path) -> list[Row]:
    """Return the header and the rows of a Parquet file.

    Class numbers become the names that Hugging Face's metadata gives them. A column of images gives their paths, and
    the images themselves are not read.
    """
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet as pq

    def texts(name: str) -> list[str]:
        kind = schema.field(name).type
        if is_image_column(kind):
            paths = file.read([f"{name}.path"]).flatten().column(0)
            return [path or "" for path in paths.to_pylist()]
        if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
            return [""] * file.metadata.num_rows
        column = file.read([name]).column(0)
        if classes := _class_names(features.get(name)):
            return [as_text(_named(value, classes)) for value in column.to_pylist()]
        if pa.types.is_nested(kind) or pa.types.is_duration(kind):
            return list(map(as_text, column.to_pylist()))
        return pl.Series(column).cast(pl.String).fill_null("").to_list()

    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            rows = enumerate(zip(*map(texts, schema.names), strict=True), start=1)
            return [("header", schema.names), *((f"row {number}", list(row)) for number, row in rows)]
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: cannot read this Parquet file ({first_line(error)}). Save it again.") from None


def is_image_column(kind: Any) -> bool:
    """Return whether an Arrow type is that of Hugging Face's images: a structure of `bytes` and a `path`."""
    import pyarrow as pa

    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _class_names(feature: Any) -> list[str] | None:
    """Return the names of a Hugging Face `ClassLabel`, or of a list of those, or None for any other feature."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    return (feature.get("names") or _class_names(feature.get("feature"))) if isinstance(feature, dict) else None


def _named(value: Any, classes: list[str]) -> Any:
    """Replace class numbers by their names. Hugging Face writes -1 for an image that has no label."""
    if isinstance(value, list):
        return [_named(each, classes) for each in value]
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else None
