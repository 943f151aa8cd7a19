"""The layout of the cache folder, and reading and writing its entries."""

import base64
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.cache.files import Check, FileIndex, stamp_of
from orchestrator.cache.keys import digest_of, read_checked_json, write_checked_json
from tasks.atomic import default_cache_folder, require_writable, staged, write_file
from tasks.datasets.labels import PackedImages
from tasks.errors import InputError
from tasks.metrics import Result
from tasks.metrics.observations import outcomes_name

# Each version of the layout has a folder of its own, so a release never misreads another's files.
CACHE_VERSION = 1
_USED = "used"  # a file whose time tells pruning when the images were last needed


def cache_folder(chosen: Path | str | None = None) -> Path:
    """Return the `chosen` folder, or else `$ORCH_CACHE`, or else the user's default cache folder."""
    return Path(chosen).expanduser() if chosen else default_cache_folder()


class Cache:
    """A folder of cached file hashes, embeddings and results. With `read_only`, a look-up writes nothing.

    Attributes:
        downloads: The folder for weights that do not come from a model hub.
        shipped: The folder for a worker's copies of the driver's checkpoints and plug-ins.
        compiled: The folder in which torch's compiler keeps the kernels that it has built on this machine.
        plugins: The folder of notes that record where to find each encoder plug-in that this user has fitted with.
    """

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self.root, self._read_only = folder.absolute() / f"v{CACHE_VERSION}", read_only
        self.downloads, self.shipped = self.root / "downloads", self.root / "shipped"
        self.compiled, self.plugins = self.root / "compiled", self.root / "plugins"

    def file_index(self, folder: Path) -> FileIndex:
        """Return the index of the content hashes of the files under `folder`."""
        return FileIndex(self.root / "files", folder, read_only=self._read_only)

    def file_digest(self, path: Path) -> str:
        """Return a file's content hash. The file is read only if it is new or has changed."""
        (finding,) = self.file_index(path.parent).examine([path.name], Check.NONE)
        if finding.flaw:
            raise InputError(f"{path} {finding.flaw}.")
        return finding.digest

    def hash_files(self, paths: Iterable[Path]) -> None:
        """Hash several files side by side, so that `file_digest` has its answers. Unreadable ones are passed over."""
        for folder, files in groupby(sorted(set(paths)), key=lambda path: path.parent):
            self.file_index(folder).examine([file.name for file in files], Check.NONE)

    def unpacked_folder(self, packed: PackedImages) -> Path:
        """Return the folder into which packed images are unpacked, whether or not that has happened."""
        return self.root / "unpacked" / folder_name(packed)

    def embeddings(self, model_key: str, kind: str) -> EmbeddingStore:
        """Return the store of a model's vectors for one `kind` of input, such as `texts`."""
        return EmbeddingStore(self._model_folder(model_key) / kind)

    def generation(self, model_key: str) -> int:
        """Return the number of a model's current generation (set of cached vectors and results).

        The number is 0 until `--force` finds the model's cached vectors outdated.
        """
        names = (path.name for path in self._generations(model_key).glob("*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def start_generation(self, model_key: str, after: int) -> None:
        """Start generation `after + 1` of a model, which atomically sets aside its earlier vectors and results."""
        write_file(self._generations(model_key) / str(after + 1), b"")

    def read_fact(self, model_key: str, name: str) -> Any:
        """Return a value that `write_fact` stored for a model, or None."""
        return self._read(self._model_folder(model_key) / name)

    def write_fact(self, model_key: str, name: str, value: Any) -> None:
        """Store a JSON value beside a model's vectors, such as a property that only the loaded model reveals."""
        write_checked_json(self._model_folder(model_key) / name, value)

    def has_any_result(self) -> bool:
        """Return whether the cache holds any result at all."""
        return (self.root / "results").is_dir()

    def has_result(self, key: str) -> bool:
        """Return whether an evaluation's result is cached and undamaged."""
        return self.read_result(key) is not None

    def read_result(self, key: str) -> Result | None:
        """Return the result of one evaluation, or None if it is missing or damaged."""
        path = self._result_path(key)
        if (stored := self._read(path)) is None:
            return None
        if "outcomes" not in stored["tables"]:
            return Result(**stored)
        try:
            outcomes = path.with_suffix(".npz").read_bytes()
        except OSError:
            return None
        whole = [outcomes_name(outcomes)] == stored["tables"]["outcomes"]["file"]
        return Result(**stored, outcomes=outcomes) if whole else None

    def write_result(self, key: str, result: Result) -> None:
        """Store the result of one evaluation."""
        if result.outcomes:
            write_file(self._result_path(key).with_suffix(".npz"), result.outcomes)
        stored = {name: part for name, part in vars(result).items() if name != "outcomes"}
        write_checked_json(self._result_path(key), stored)

    def read_note(self, key: str) -> Any:
        """Return the value that `write_note` stored under `key`, or None."""
        return self._read(self.root / "notes" / key[:32])

    def write_note(self, key: str, value: Any) -> None:
        """Store a JSON value that was computed from embeddings, such as a diagnostic."""
        write_checked_json(self.root / "notes" / key[:32], value)

    def thumbnail(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Return the thumbnail of the image whose hash is `key`. If none is cached, call `make` and cache it."""
        path = self.root / "thumbnails" / key[:32]
        if (text := self._read(path)) is None:
            write_checked_json(path, text := base64.b64encode(make()).decode())
        return base64.b64decode(text)

    def _read(self, path: Path) -> Any:
        """Read an entry, and update its modification time. Pruning goes by that, as access times are often not kept."""
        if not self._read_only:
            with suppress(OSError):
                os.utime(path)
        return read_checked_json(path)

    def _model_folder(self, model_key: str) -> Path:
        return self.root / "embeddings" / model_key[:32]

    def _generations(self, model_key: str) -> Path:
        """Return the folder that holds one empty marker file per generation that a model has started.

        Pruning must leave this folder alone, or outdated results would become current again.
        """
        return self.root / "generations" / model_key[:32]

    def _result_path(self, key: str) -> Path:
        return self.root / "results" / key[:2] / key[2:32]


@contextmanager
def writable_cache(folder: Path) -> Iterator[Cache]:
    """Yield the cache in `folder` or, if that cannot be written, a temporary one."""
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
        try:
            require_writable(folder, "--cache")
        except InputError as error:
            events.warn(f"nothing will be cached. {error}")
            folder = Path(scratch)
        yield Cache(folder)


def folder_name(packed: PackedImages) -> str:
    """Return the name of the folder for some packed images. It changes whenever one of their files does."""
    return digest_of([packed.column, [[str(path.resolve()), stamp_of(path.stat())] for path in packed.archives]])[:32]


def unpack(packed: PackedImages, folder: Path) -> None:
    """Unpack images into `folder`, unless that has been done. The folder appears only once it is complete.

    Raises:
        InputError: If their files are damaged, or changed after the folder was named.
        StorageError: If they cannot be written.
    """
    if folder.is_dir():
        with suppress(OSError):
            (folder / _USED).touch()
        return
    events.note(f"Unpacking the images of {packed.archives[0].parent} into the cache")
    with staged(folder) as partial:
        packed.unpack(partial)
        if folder_name(packed) != folder.name:
            raise InputError(f"{packed.archives[0].parent}: its files changed during the run. Run again.")
