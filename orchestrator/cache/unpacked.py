"""Unpacking images that lie inside other files, such as Parquet shards, into a folder of the cache."""

from contextlib import suppress
from pathlib import Path

from orchestrator import events
from orchestrator.cache.files import stamp_of
from orchestrator.cache.keys import digest_of
from tasks.atomic import staged
from tasks.datasets.manifest import PackedImages
from tasks.errors import InputError

_USED = "used"  # a file whose time tells pruning when the images were last needed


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
