"""Reading the benchmarks' `.t7` metadata files without torch. Each is a list of records written by `torch.save`."""

from pathlib import Path

from tasks.checkpoints.torch_file import UnreadableError, read_saved
from tasks.errors import InputError
from tasks.textfile import require_file

_KEYS = ("image", "attr", "obj", "set")


def read_t7(path: Path) -> list[dict[str, str]]:
    """Return the records of a `.t7` file. Each record has at least the keys `image`, `attr`, `obj` and `set`.

    Raises:
        InputError: If the file is not a list of such records.
    """
    require_file(path, "the dataset's metadata")
    try:
        records = read_saved(path).content
    except UnreadableError as error:
        raise InputError(f"{error}. It must be the dataset's metadata_*.t7.") from None
    if not isinstance(records, list | tuple):
        raise InputError(f"{path}: this is no list of records; it may be a cache. Give the dataset's metadata_*.t7.")
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in _KEYS):
            raise InputError(f"{path}, record {number}: expected text for each of {', '.join(_KEYS)}.")
    return [{key: value for key, value in record.items() if isinstance(value, str)} for record in records]
