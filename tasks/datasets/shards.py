"""Images that lie inside Parquet or Arrow files, as Hugging Face stores them. Each file is called a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tasks.datasets.typed_tables import ARROW_MARK, PARQUET_MARK, arrow_file

_BATCH = 64


def holds_images(path: Path, column: str) -> bool:
    """Return whether a table's `column` holds the images themselves, and not only their paths."""
    with path.open("rb") as start:
        return start.read(4) in (PARQUET_MARK, ARROW_MARK) and next(_contents(path, column, 1), None) is not None


def _contents(path: Path, column: str, size: int) -> Iterator[bytes | None]:
    """Yield the bytes in each cell of a column, or None for a cell that has none. `size` cells are read at a time."""
    with arrow_file(path) as (_, batches):
        for cell in (cell for batch in batches([column], size) for cell in batch.column(0).to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            yield content if isinstance(content, bytes) else None


def unpacked_path(shard: int, row: int) -> str:
    """Return where an image is unpacked to, given the place of its shard in the list and its row, counted from 1."""
    return f"{shard}/{row}"


@dataclass(frozen=True)
class Shards:
    """Implements `tasks.datasets.manifest.PackedImages` for `archives` that have the images in `column`."""

    archives: Sequence[Path]
    column: str

    def unpack(self, folder: Path) -> None:
        for shard, path in enumerate(self.archives):
            (folder / unpacked_path(shard, 1)).parent.mkdir(parents=True, exist_ok=True)
            for row, content in enumerate(_contents(path, self.column, _BATCH), start=1):
                if content:
                    (folder / unpacked_path(shard, row)).write_bytes(content)
