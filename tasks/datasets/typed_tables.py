"""Reading the table formats whose values have types (Parquet, Arrow, Excel and JSON), and the images inside some.

The libraries are slow to import, so each function imports those that it needs.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

import polars as pl

from tasks.datasets.records import mapped
from tasks.errors import InputError, first_line
from tasks.textfile import lines_of

Row = tuple[int, list[str]]  # the number of a row or a line, which is 0 for a header that has none, and its values

ARROW_MARKS = (b"PAR1", b"\xff\xff\xff\xff")  # the first bytes of a Parquet file, and of an Arrow stream


def as_text(value: Any) -> str:
    """Return a cell's value as a person would type it. A list or a mapping becomes JSON."""
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Classes(NamedTuple):
    """The `datasets` library's `features` of some columns. Those that are a `ClassLabel` name the column's classes.

    `are_parsed` says whether the library finds the numbers in a CSV file before it applies them.
    """

    features: Mapping[str, Any] = {}
    are_parsed: bool = True

    def name(self, heading: str, value: Any) -> str:
        """Return a cell as text, with the name of each class in it. The library writes -1 where there is no label."""
        feature: Any = self.features.get(heading)
        feature = getattr(feature, "feature", feature)  # of a list's items
        if not hasattr(feature, "int2str") or not as_text(value):
            return as_text(value)
        try:
            items = value if isinstance(value, list) else [value]
            numbers = [feature.str2int(item) if isinstance(item, str) else int(item) for item in items]
            names = [feature.int2str(number) for number in numbers if number != -1]
        except (ValueError, TypeError):
            raise InputError(f"the column {heading!r} has {value!r}, which is none of its listed classes.") from None
        return as_text(names) if len(names) > 1 else "".join(names)

    def names_of_text(self, heading: str, cells: pl.Series) -> pl.Series:
        """Return the `name` of each cell in a column of a CSV file."""
        if not hasattr(self.features.get(heading), "int2str"):
            return cells
        are_numbers = self.are_parsed and cells.str.contains(r"^(-?\d+(\.0)?)?$").all()
        return mapped(cells, lambda cell: self.name(heading, float(cell) if cell and are_numbers else cell))


def json_rows(path: Path, text: str, classes: Classes) -> tuple[str, Row, Iterator[Row]]:
    """Return the word for a row of a JSON Lines file or of a JSON list of objects, its header, and its rows."""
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

    with suppress(json.JSONDecodeError, RecursionError):
        whole = json.loads(text) if unit == "line" else {}
        if any(isinstance(value, list | dict) for value in whole.values()):
            is_coco = {"images", "annotations"} <= whole.keys()
            layout = "in COCO's layout" if is_coco else f"with {', '.join(list(whole)[:5])}"
            raise InputError(
                f"{path}: this is one JSON object {layout}. orch needs a table with a row for each image: save the "
                "columns image, attr and obj as CSV, as JSON Lines, or as a JSON list of objects."
            )
    keys: dict[str, None] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise InputError(f'{path}, {unit} {number}: expected an object, as in {{"image": "a.jpg", "attr": ...}}.')
        keys |= dict.fromkeys(record)
    return unit, (0, list(keys)), ((n, [classes.name(key, each.get(key)) for key in keys]) for n, each in records())


def worksheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible worksheet of an `.xlsx` file, by name. A formula gives its saved result."""
    import openpyxl

    def rows(sheet: Any) -> list[Row]:
        sheet.reset_dimensions()  # some programs record too small a size, which would hide rows
        return [(n, list(map(as_text, values))) for n, values in enumerate(sheet.iter_rows(values_only=True), start=1)]

    try:
        # The library warns about styles and data validation, which do not matter here.
        with path.open("rb") as file, catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"} or {"": []}
    except Exception as error:  # the zip and XML readers each raise errors of their own
        raise InputError(
            f"{path}: this is a zip archive, but no whole Excel workbook ({first_line(error)}). Unpack it, or save it "
            "as .xlsx or as CSV."
        ) from None


def arrow_rows(path: Path, classes: Classes) -> Iterator[Row]:
    """Yield the header and the rows of a Parquet or Arrow file.

    Classes are named once: by `classes`, or else by the features in the file. A column of images gives their paths, and
    the images themselves are not read. Nor is a column of bytes, of sound or of vectors, whose cells are empty here.
    """
    schema = next(_read_arrow(path, [], 1))
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Features

        classes = Classes({**Features.from_arrow_schema(schema), **classes.features})
    images = [field.name for field in schema if _children(field.type).keys() == {"bytes", "path"}]
    read = [field.name for field in schema if field.name in images or not _is_bulky(field.type)]

    def texts(name: str, column: Any) -> list[str]:
        if name in images:
            column = column.field("path")
        elif name not in classes.features and not _children(column.type) and column.type not in ("float", "double"):
            with suppress(pl.exceptions.PolarsError):  # this is quicker
                return pl.Series(column).cast(pl.String).fill_null("").to_list()
        return [classes.name(name, value) for value in column.to_pylist()]

    batches, numbers = _read_arrow(path, [f"{name}.path" if name in images else name for name in read], 4096), count(1)
    yield 0, next(batches).names
    for batch in batches:
        columns = (texts(name, batch[name]) if name in read else [""] * len(batch) for name in schema.names)
        yield from ((next(numbers), list(row)) for row in zip(*columns, strict=True))


def _read_arrow(path: Path, columns: Sequence[str], size: int) -> Iterator[Any]:
    """Yield the schema of a Parquet or Arrow file, and then some of its columns in batches of `size` rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as memory:
            if memory.read_at(4, 0) == ARROW_MARKS[0]:
                file = pq.ParquetFile(memory)
                yield from chain([file.schema_arrow], file.iter_batches(size, columns=columns))
            else:
                table = pa.ipc.open_stream(memory).read_all()  # this maps the file, and copies nothing
                yield from chain([table.schema], table.to_batches(size))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: cannot read this table ({first_line(error)}). Save it again.") from None


def _children(kind: Any) -> dict[str, Any]:
    """Return the types inside an Arrow type, by name."""
    return {kind.field(place).name: kind.field(place).type for place in range(kind.num_fields)}


def _is_bulky(kind: Any) -> bool:
    """Return whether an Arrow type holds bytes, or lists of floating-point numbers, at any depth. No label does."""
    import pyarrow as pa

    if "binary" in str(kind).partition("<")[0] or isinstance(kind, pa.BaseExtensionType):
        return True
    inner = list(_children(kind).values())
    return any(map(_is_bulky, inner)) or (len(inner) == 1 and pa.types.is_floating(inner[0]))


@dataclass(frozen=True)
class Shards:
    """Parquet or Arrow files that have their images in `column`. See `tasks.datasets.manifest.PackedImages`.

    An image is unpacked to `shard/row`: the index of its file among the `archives`, and its row, counted from 1.
    """

    archives: Sequence[Path]
    column: str

    def has_images(self) -> bool:
        """Return whether the first file holds the images themselves, and not only their paths."""
        with self.archives[0].open("rb") as file:
            return file.read(4) in ARROW_MARKS and next(self._contents(self.archives[0], 1), None) is not None

    def unpack(self, folder: Path) -> None:
        for shard, path in enumerate(self.archives):
            (folder / str(shard)).mkdir(parents=True, exist_ok=True)
            for row, content in enumerate(self._contents(path, 64), start=1):
                if content:
                    (folder / f"{shard}/{row}").write_bytes(content)

    def _contents(self, path: Path, size: int) -> Iterator[bytes | None]:
        """Yield the bytes in each cell of a file, or None for a cell that has none. `size` cells are read at a time."""
        next(batches := _read_arrow(path, [self.column], size))
        for cell in (cell for batch in batches for cell in batch[self.column].to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            yield content if isinstance(content, bytes) else None
