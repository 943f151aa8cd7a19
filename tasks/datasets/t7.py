"""Reading the benchmarks' `.t7` metadata files without torch. Each is a list of records written by `torch.save`.

The reader builds only plain containers, so it is stricter than torch's `weights_only`.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from tasks.errors import InputError, first_line
from tasks.textfile import MAX_BYTES, is_web_page, read_bytes

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_KEYS = ("image", "attr", "obj", "set")


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only plain text is loaded")


def read_t7(path: Path) -> list[dict[str, str]]:
    """Return the records of a `.t7` file. Each record has at least the keys `image`, `attr`, `obj` and `set`.

    Raises:
        InputError: If the file is not a list of such records.
    """
    raw = read_bytes(path)
    if is_web_page(raw[:64]):
        raise InputError(f"{path}: this is a web page, perhaps a login or a quota notice. Download the file again.")
    try:
        records = _unpickle(raw)
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = first_line(error) if "plain text" in str(error) else "it is cut off, or of another kind"
        raise InputError(
            f"{path}: this is not a .t7 file of records: {cause}. Give the dataset's metadata_*.t7."
        ) from None
    if not isinstance(records, list | tuple):
        raise InputError(f"{path}: this is no list of records; it may be a cache. Give the dataset's metadata_*.t7.")
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in _KEYS):
            raise InputError(f"{path}, record {number}: expected text for each of {', '.join(_KEYS)}.")
    return [{key: value for key, value in record.items() if isinstance(value, str)} for record in records]


def _unpickle(raw: bytes) -> Any:
    file = io.BytesIO(raw)
    if raw.startswith(b"PK"):
        archive = zipfile.ZipFile(file)
        with archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as member:
            file = io.BytesIO(member.read(MAX_BYTES))
    loaded = _PlainData(file, encoding="utf-8").load()
    if loaded == _LEGACY_MAGIC:  # in torch's old format, a version and the system's details come before the object
        for _ in range(3):
            loaded = _PlainData(file, encoding="utf-8").load()
    return loaded
