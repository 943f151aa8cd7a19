"""Reading a user's `.npz` file that has a row for each image. Nothing in it is ever unpickled."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tasks.datasets.image_paths import match_names
from tasks.datasets.manifest import image_name
from tasks.errors import InputError, counted, first_few
from tasks.textfile import require_file

Arrays = Mapping[str, NDArray[Any]]

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class ArrayFile:
    """The file at `path`. `content` says in messages what it should hold, and `version` is its newest format."""

    content: str
    version: int

    def __init__(self, path: Path) -> None:
        self.path = path

    def image_names(self) -> list[str]:
        """Return the normalised name of each row's image."""
        with self._open() as arrays:
            return list(map(image_name, self._names(arrays, "image")))

    def image_rows(self, names: Collection[str]) -> dict[str, int]:
        """Map those of a dataset's image names that the file has to their first rows."""
        rows = {name: row for row, name in reversed([*enumerate(self.image_names())])}
        return {name: rows[stored] for name, stored in match_names(names, rows).items()}

    def require_images(self, names: Sequence[str], found: Collection[str], lack: str, noun: str = "image") -> None:
        """Raise an `InputError` unless all the `names` were `found`. It starts with `lack`, such as `no scores of`."""
        if missing := [repr(name) for name in dict.fromkeys(names) if name not in found]:
            example = "".join(f" Its first is {name!r}." for name in self.image_names()[:1])
            raise InputError(
                f"{self.path}: {lack} {counted(len(missing), noun)}. `images` must hold the dataset's image names as "
                f"its table writes them.{example} Missing:{first_few(missing)}"
            )

    @contextmanager
    def _open(self) -> Iterator[Arrays]:
        require_file(self.path, self.content)
        with self.path.open("rb") as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            except _UNREADABLE:
                raise InputError(f"{self.path}: this is not a whole .npz file. Save it with numpy.savez.") from None
            yield arrays

    def _require_version(self, arrays: Arrays) -> None:
        if (version := self._value(arrays, "format_version", "iuf", self.version)) > self.version:
            raise InputError(
                f"{self.path}: it has format {version}, and this orch reads up to {self.version}. Upgrade orch."
            )

    def _names(self, arrays: Arrays, kind: str) -> list[str]:
        names = self._array(arrays, f"{kind}s")
        if names.ndim != 1 or names.dtype.kind not in "USiu":
            raise InputError(f"{self.path}: `{kind}s` must be a flat array of strings, not {names.dtype}{names.shape}.")
        return [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names.tolist()]

    def _value(self, arrays: Arrays, name: str, kinds: str, default: Any) -> Any:
        if name not in arrays:
            return default
        if (array := self._array(arrays, name)).size != 1 or array.dtype.kind not in kinds:
            raise InputError(f"{self.path}: `{name}` must be one value, such as {default!r}. Correct or rename it.")
        return array.item()

    def _array(self, arrays: Arrays, name: str) -> NDArray[Any]:
        with self._reading(arrays, name):
            return arrays[name]

    def _row_blocks(self, name: str, shape: tuple[int, int], step: int) -> Iterator[NDArray[Any]]:
        """Yield a matrix of numbers that must have this shape, `step` rows at a time."""
        with self._open() as arrays, self._reading(arrays, name), zipfile.ZipFile(self.path) as archive:
            member = archive.open(f"{name}.npy")
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            found, is_by_column, dtype = read_header(member)
            if found != shape or dtype.kind not in "fiu":
                raise InputError(f"{self.path}: `{name}` must be numbers of shape {shape}, but is {dtype}{found}.")
            if is_by_column:  # as a transposed array is saved
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(member, copy)
                    copy.flush()
                    whole = np.memmap(copy, dtype, "r", shape=shape, order="F")
                    yield from (whole[start : start + step] for start in range(0, shape[0], step))
                return
            for count in (min(step, shape[0] - start) for start in range(0, shape[0], step)):
                yield np.frombuffer(member.read(count * shape[1] * dtype.itemsize), dtype).reshape(count, shape[1])

    @contextmanager
    def _reading(self, arrays: Arrays, name: str) -> Iterator[None]:
        """Word whatever goes wrong while the block reads one array."""
        if name not in arrays:
            raise InputError(
                f"{self.path}: no array `{name}`; it has {', '.join(arrays) or 'none'}. Save one so named."
            )
        try:
            yield
        except _UNREADABLE as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{self.path}: `{name}` holds pickled Python objects, which are never loaded. "
                    "Save strings as numpy.array(values, dtype=str), and vectors as floats."
                ) from None
            raise InputError(f"{self.path}: `{name}` is damaged ({error}). Save the file again.") from None
