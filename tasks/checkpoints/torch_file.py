"""The one reader of files that torch or safetensors saved: checkpoints, embeddings and the benchmarks' `.t7` lists.

It never imports or calls anything that a file names. Plain containers, tensors and NumPy arrays are rebuilt here, and
any other object, such as the OmegaConf lists in MERU's checkpoints, becomes an `Ignored`. torch is imported only when a
tensor's values are asked for, so planning can read names and shapes without it.
"""

import io
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from tasks.account import Item, Use
from tasks.errors import WeightsError
from tasks.textfile import MAX_BYTES, is_web_page, read_bytes

if TYPE_CHECKING:
    from torch import Tensor

_UNZIPPED_MAGIC = 0x1950A86A20F9469CFC6C  # the first value in the format that torch wrote before its version 1.6
# The dtype of each class of storage. The number in its name is the bits of one value.
_DTYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_DTYPES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # distributed and compiled training put these before each name


class UnreadableError(WeightsError):
    """A file cannot be read. The message starts with its path."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's `shape`, and a function that will `load` it. The result may be a view of the file."""

    shape: tuple[int, ...]
    load: Callable[[], "Tensor"]


class Saved(NamedTuple):
    """What was saved in a file, with a `StoredTensor` for each tensor, and the `metadata` of a safetensors file."""

    content: Any
    metadata: dict[str, str]


def read_saved(path: Path) -> Saved:
    """Read a file. Its content decides the format, which may be gzipped, because files get renamed.

    Raises:
        UnreadableError: If the file is missing, damaged or of another kind.
    """
    try:
        with path.open("rb") as file:
            if is_web_page(start := file.read(64)) or start.startswith(b"version https://git-lfs"):
                raise UnreadableError(f"{path} is a web page or a Git LFS pointer. Download the file itself")
            if start[8:9] == b"{":
                return _read_safetensors(path)
            unpacked = bytearray(read_bytes(path)) if start.startswith(b"\x1f\x8b") else None
            # The tensors' values stay in `whole`, which has the same bytes as `stream`.
            whole = np.frombuffer(unpacked, np.uint8) if unpacked else np.memmap(path, mode="c")
            stream: IO[bytes] = io.BytesIO(unpacked) if unpacked else file
            stream.seek(0)
            is_zipped = bytes(whole[:2]) == b"PK"
            return Saved(_read_zipped(path, stream, whole) if is_zipped else _read_unzipped(stream, whole), {})
    except UnreadableError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = getattr(error, "strerror", None) or "it is cut off, damaged, or something else"
        raise UnreadableError(f"{path} cannot be read as a torch or safetensors file: {cause}") from error


def stored_state(path: Path) -> tuple[dict[str, StoredTensor], list[Item]]:
    """Find a checkpoint's state dict, whether it is all of the file or sits beside training state. No tensor is read.

    Returns:
        The state dict, and an item for each other one beside it, such as a moving average of the weights.

    Raises:
        WeightsError: If the file is damaged, or has no state dict.
    """
    stored, others = read_saved(path).content, []
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            others += [name for name, value in stored.items() if name != key and _is_state(value)]
            stored = stored[key]
    if not _is_state(stored):
        raise WeightsError(
            f"{path} holds no state dict, either alone or under `model` or `state_dict`. If it is a whole pickled "
            "model that you trust, load it yourself and save its state dict"
        )
    account = [Item("state dict", str(name), Use.UNUSED, f"in {path.name}") for name in others]
    return {_WRAPPERS.sub("", str(key)): value for key, value in stored.items()}, account


def _is_state(value: object) -> bool:
    return isinstance(value, Mapping) and {type(each) for each in value.values()} == {StoredTensor}


def _read_safetensors(path: Path) -> Saved:
    opened = cache(partial(safe_open, path, "pt"))

    def load(name: str) -> "Tensor":
        return opened().get_tensor(name)

    with safe_open(path, "np") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        return Saved({name: StoredTensor(shapes[name], partial(load, name)) for name in shapes}, file.metadata() or {})


def _read_zipped(path: Path, file: IO[bytes], whole: NDArray[np.uint8]) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise UnreadableError(f"{path} is a TorchScript archive, which holds code and is never loaded")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise UnreadableError(f"{path} was saved on a big-endian machine. Load it yourself, and save it again")
        if any(info.file_size > info.compress_size + MAX_BYTES for info in members.values()):
            raise UnreadableError(f"{path} is compressed, and too large to unpack. Give it as torch saved it")
        with archive.open(members["data.pkl"]) as member:
            content = (reader := _Reader(member)).load()
        for key, size in reader.sizes.items():
            if (info := members[f"data/{key}"]).compress_type == zipfile.ZIP_STORED:
                # A member's bytes follow a header of 30 bytes, which ends with the lengths of two further fields.
                start = info.header_offset + 30 + sum(struct.unpack_from("<HH", whole.data, info.header_offset + 26))
                reader.supply(key, whole[start : start + min(size, info.file_size)])
            else:
                reader.supply(key, np.frombuffer(bytearray(archive.read(info)), np.uint8))
    return content


def _read_unzipped(file: IO[bytes], whole: NDArray[np.uint8]) -> Any:
    if type(first := _Reader(file).load()) is not int or first != _UNZIPPED_MAGIC:
        return first  # a plain pickle
    _Reader(file).load(), _Reader(file).load()  # a version, and the system's details
    content = (reader := _Reader(file)).load()
    keys, start = _Reader(file).load(), file.tell()
    for key in keys:  # each storage follows its length, which takes 8 bytes
        reader.supply(key, whole[start + 8 : (start := start + 8 + reader.sizes[key])])
    return content


class Ignored:
    """A stand-in for an object of a class that is never loaded. Its class has that class's name."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        pass

    __call__ = __setitem__ = append = extend = add = _ignore


class _Mapping(dict[Any, Any]):
    """A stand-in for any kind of dictionary, which keeps the items alone."""

    def __init__(self, items: Any = None, *_: Any) -> None:
        super().__init__(items if isinstance(items, list | dict) else ())

    def __setstate__(self, _: Any) -> None:
        pass


class _Array(np.ndarray[Any, Any]):
    """A NumPy array that checks the state which a pickle gives it."""

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        checked: Any = _array(data, dtype, shape, "F" if is_fortran else "C").__reduce__()
        super().__setstate__(checked[2])


def _array(data: Any, dtype: Ignored, shape: Any, order: str = "C", axes: Any = None) -> NDArray[Any]:
    """Rebuild an array of numbers, text, bytes or objects. One of any other type holds a single `Ignored`."""
    if isinstance(data, list):  # of objects, which are listed row by row
        is_plain = len(set(map(type, data))) == 1 and isinstance(data[0], str | bytes | int | float)
        return (np.array(data) if is_plain else np.fromiter(data, object)).reshape(shape)
    code = dtype.state[1] + dtype.arguments[0]  # the byte order, the kind and the size
    if not re.fullmatch(r"[<>|][biufcSU]\d+", code):
        return np.array(Ignored())
    # Python 2 pickled bytes as text.
    values = np.ndarray(
        shape, code, data.encode() if isinstance(data, str) else data, order="F" if order == "F" else "C"
    )
    return values.transpose(axes) if axes else values


class _Reader(pickle.Unpickler):
    """An unpickler that imports nothing. It notes the `sizes` in bytes of the storages that it needs."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.sizes: dict[str, int] = {}
        self._storages: dict[str, NDArray[np.uint8]] = {}

    def supply(self, key: str, data: NDArray[np.uint8]) -> None:
        if len(data) != self.sizes[key]:
            raise EOFError
        self._storages[key] = data

    def persistent_load(self, identifier: Any) -> tuple[str, str | None]:
        _, kind, key, _, count, *view = identifier
        dtype = _DTYPES.get(kind.__name__.removesuffix("Storage"))
        self.sizes[key] = count * int(re.sub(r"\D", "", dtype or "") or 8) // 8
        return key, None if any(view) else dtype

    def find_class(self, module: str, name: str) -> Any:
        """Return a new object each time, as a pickle can set attributes on whatever it is given."""
        match module.partition(".")[0], name:
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return lambda *arguments: self._tensor(*arguments)
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", "_rebuild_from_type_v2":
                return lambda rebuild, kind, arguments, state: rebuild(*arguments)
            case "numpy", "_reconstruct":
                return lambda *_: _Array(0)
            case "numpy", "scalar":
                return lambda dtype, data=b"": _array(data, dtype, ()).item()
            case "numpy", "_frombuffer":  # this is how protocol 5 pickles an array
                return lambda *arguments: _array(*arguments)
            case "builtins" | "__builtin__", "bytes":  # and this how protocol 2 pickles no bytes
                return lambda: b""
            case "_codecs", "encode":  # this is how bytes are pickled
                return lambda text, _: text.encode("latin1")
        return type(name, (_Mapping if name.lower().endswith("dict") else Ignored,), {})

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *more: Any) -> StoredTensor | Ignored:
        """Rebuild a tensor. `more` has two values for autograd, then any dtype, and any flags that alter the values."""
        key, dtype = storage
        dtype = next((value.__name__ for value in more[2:] if isinstance(value, type)), dtype)
        if dtype is None or any(isinstance(value, dict) and value for value in more[2:]):
            return Ignored()

        def load() -> "Tensor":
            import torch

            if (data := self._storages[key]).ctypes.data % 16:  # vector instructions need aligned numbers
                data = self._storages[key] = data.copy()
            kind = vars(torch)[dtype]
            flat = torch.frombuffer(data, dtype=kind) if len(data) else torch.empty(0, dtype=kind)
            return flat.as_strided(shape, strides, offset)

        return StoredTensor(tuple(shape), load)
