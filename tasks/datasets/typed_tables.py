"""Reading the table formats whose values have types (Parquet, Arrow, Excel and JSON Lines) as rows of text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from tasks.errors import InputError, first_line
from tasks.textfile import lines_of

Row = tuple[int, list[str]]  # the number of a row or a line, which is 0 for a header that has none, and its values

PARQUET_MARK, ARROW_MARK = b"PAR1", b"\xff\xff\xff\xff"  # the first bytes of those files


def as_text(value: Any) -> str:
    """Return a cell's value as a person would type it. A list or a mapping becomes JSON."""
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def json_rows(path: Path, text: str) -> tuple[str, Iterator[Row]]:
    """Return the word for a row of a JSON Lines file or of a JSON list of objects, and its header and rows."""
    unit = "entry" if text[:4096].lstrip().startswith("[") else "line"

    def parse(part: str, start: int) -> Any:
        try:
            return json.loads(part)
        except (json.JSONDecodeError, RecursionError) as error:
            line, cause = start + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "nested too deep")
            raise InputError(f"{path}, line {line}: this is not valid JSON ({cause}). Correct it.") from None

    def records() -> Iterator[tuple[int, Any]]:
        if unit == "entry":
            return enumerate(parse(text, 1), start=1)
        return ((n, parse(line.rstrip(), n)) for n, line in enumerate(lines_of(text), start=1) if line.strip())

    if unit == "line":
        _refuse_one_object(path, text)
    keys: dict[str, None] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise InputError(f'{path}, {unit} {number}: expected an object, as in {{"image": "a.jpg", "attr": ...}}.')
        keys |= dict.fromkeys(record)
    rows = ((number, [as_text(record.get(key)) for key in keys]) for number, record in records())
    return unit, chain([(0, list(keys))], rows)


def _refuse_one_object(path: Path, text: str) -> None:
    """Raise an `InputError` if a JSON file is a single object that holds lists or objects, as a COCO file is."""
    try:
        whole = json.loads(text)
    except (json.JSONDecodeError, RecursionError):
        return
    if any(isinstance(value, list | dict) for value in whole.values()):
        layout = (
            "in COCO's layout" if {"images", "annotations"} <= whole.keys() else f"with {', '.join(list(whole)[:5])}"
        )
        raise InputError(
            f"{path}: this is one JSON object {layout}. orch needs a table with a row for each image: save the "
            "columns image, attr and obj as CSV, as JSON Lines, or as a JSON list of objects."
        )


def worksheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible worksheet of an `.xlsx` file, by name. A formula gives its saved result."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs record too small a size, which would hide rows
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield number, list(map(as_text, values))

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


@contextmanager
def arrow_file(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the schema of a Parquet or Arrow file, and a function that reads some of its columns in small batches.

    Raises:
        InputError: If the file is damaged.
    """
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet as pq

    def of_stream(columns: Sequence[str], size: int) -> Iterator[Any]:
        names = [column if column in table.column_names else column.rpartition(".")[0] for column in columns]
        return iter(table.select(names).to_batches(size))

    try:
        with pa.memory_map(str(path)) as mapped:
            if mapped.read_at(4, 0) == ARROW_MARK:
                table = pa.ipc.open_stream(mapped).read_all()  # this maps the file, and copies nothing
                yield table.schema, of_stream
            else:
                file = pq.ParquetFile(mapped)
                yield file.schema_arrow, lambda columns, size: file.iter_batches(size, columns=columns)
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: cannot read this table ({first_line(error)}). Save it again.") from None


def arrow_rows(path: Path) -> Iterator[Row]:
    """Yield the header and the rows of a Parquet or Arrow file.

    Class numbers become the names that Hugging Face's metadata gives them. A column of images gives their paths, and
    the images themselves are not read. Nor is a column of bytes, of sound or of vectors, whose cells are empty here.
    """
    import polars as pl
    import pyarrow as pa

    def texts(name: str, column: Any) -> list[str]:
        if pa.types.is_struct(column.type) and name in images:
            return [path or "" for path in column.field("path").to_pylist()]
        if classes := _class_names(features.get(name)):
            return [as_text(_named(value, classes)) for value in column.to_pylist()]
        if pa.types.is_nested(column.type) or pa.types.is_duration(column.type) or pa.types.is_floating(column.type):
            return list(map(as_text, column.to_pylist()))
        return pl.Series(column).cast(pl.String).fill_null("").to_list()

    with arrow_file(path) as (schema, batches):
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        images = [field.name for field in schema if is_image_column(field.type)]
        read = [field.name for field in schema if field.name in images or not _is_bulky(field.type)]
        yield 0, schema.names
        number = 0
        for batch in batches([f"{name}.path" if name in images else name for name in read], 4096):
            cells = {name: texts(name, batch.column(name)) for name in read}
            for row in zip(*(cells.get(name, [""] * len(batch)) for name in schema.names), strict=True):
                yield (number := number + 1), list(row)


def _is_bulky(kind: Any) -> bool:
    """Return whether an Arrow type holds bytes, or lists of floating-point numbers, at any depth. No label does."""
    import pyarrow as pa

    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or isinstance(kind, pa.BaseExtensionType):
        return True
    inner = [kind.field(place).type for place in range(kind.num_fields)]
    return any(map(_is_bulky, inner)) or (len(inner) == 1 and pa.types.is_floating(inner[0]))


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
