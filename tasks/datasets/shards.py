"""Images that lie inside Parquet files, as the Hugging Face Hub stores them. Each file is called a shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tasks.datasets.typed_tables import is_image_column
from tasks.errors import InputError, first_line

_BATCH = 64


def holds_images(path: Path, column: str) -> bool:
    """Return whether a table is a Parquet file whose `column` holds the images themselves, and not only their paths."""
    with path.open("rb") as start:
        if start.read(4) != b"PAR1":
            return False
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        if not is_image_column(kind := file.schema_arrow.field(column).type):
            return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        first = next(file.iter_batches(1, columns=[f"{column}.bytes"]), None)
        return first is not None and first.column(0).flatten()[0].null_count == 0


def unpacked_path(shard: int, row: int) -> str:
    """Return where an image is unpacked to, given the place of its shard in the list and its row, counted from 1."""
    return f"{shard}/{row}"


@dataclass(frozen=True)
class Shards:
    """Implements `tasks.datasets.manifest.PackedImages` for Parquet `archives` that have the images in `column`."""

    archives: Sequence[Path]
    column: str

    def unpack(self, folder: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        for shard, path in enumerate(self.archives):
            (folder / unpacked_path(shard, 1)).parent.mkdir(parents=True, exist_ok=True)
            try:
                with pq.ParquetFile(path) as file:
                    batches = file.iter_batches(_BATCH, columns=[self.column])
                    for row, cell in enumerate((c for batch in batches for c in batch.column(0).to_pylist()), start=1):
                        if content := cell["bytes"] if isinstance(cell, dict) else cell:
                            (folder / unpacked_path(shard, row)).write_bytes(content)
            except pa.ArrowException as error:
                raise InputError(f"{path}: cannot read its images ({first_line(error)}). Get it again.") from None
