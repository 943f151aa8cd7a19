"""Hashing and checking a dataset's image files, and reading them for an encoder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.cache.files import Check, FileFacts, FileIndex, HashedFile, Meanwhile
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.cache.unpacked import unpack
from orchestrator.sources.dataset import Dataset, listed
from tasks.errors import InputError, MissingInputError, counted
from tasks.images.deep import PixelRange
from tasks.images.rendering import Quirk, Rendering

SKIP_ADVICE = "Restore them, or set `skip_bad_images: true` to go on without them"


def image_key(content: str, quirks: Quirk, rendering: Rendering) -> str:
    """Return an image's key in the embedding cache: its `content` hash, with any effect that `rendering` has."""
    effect = rendering.effect_on(quirks)
    return digest_of([content, effect]) if effect else content


class ImageSet(Dataset):
    """A dataset whose images have been hashed and checked.

    Attributes:
        contents: Each usable image's content hash.
        quirks: The ways in which each usable image, as displayed, differs from its stored pixels.
        ranges: The range of each usable image's values, or None unless it has more than 8 bits.
    """

    def __init__(self, whole: Dataset, findings: Sequence[FileFacts], index: FileIndex | None = None) -> None:
        super().__init__(whole.name, whole.manifest, _flaws(whole, findings), _contents(whole, findings))
        self.contents, self._index = [finding.digest for finding in findings if not finding.flaw], index
        self.quirks = [finding.quirks for finding in findings if not finding.flaw]
        self.ranges = [finding.pixel_range for finding in findings if not finding.flaw]

    def keys(self, rendering: Rendering) -> list[str]:
        """Return each image's key in the embedding cache."""
        return [self._key(row, rendering) for row in range(len(self.contents))]

    def training_ranges(self) -> list[PixelRange]:
        """Return the ranges of the deep images that may be trained on.

        If orch makes the split, those are all of them, so that every seed shares one scale and one set of vectors.
        """
        rows = range(len(self.ranges)) if self.manifest.made_split else self.labels.rows("train").tolist()
        return [values for row in rows if (values := self.ranges[row])]

    def read(self, rows: Sequence[int]) -> list[bytes]:
        """Return the bytes of the image files in `rows`, or raise an `InputError` if one changed since its hashing."""
        source, names = self.manifest.source, [self.manifest.files[row] for row in rows]
        if not isinstance(source, Path):
            return [source.read(name) for name in names]
        assert self._index is not None
        files = []
        for name in names:
            if (content := self._index.read(name)) is None:
                raise InputError(f"{source / name} changed or went away during the run. Run again.")
            files.append(content)
        return files

    def locate(self, rows: Sequence[int]) -> list[HashedFile | bytes]:
        """Return where the image files in `rows` are. An image that orch draws has no file, so its bytes are given."""
        if self._index is None:
            return list(self.read(rows))
        return [self._index.locate(self.manifest.files[row]) for row in rows]

    def image(self, row: int) -> tuple[str, Callable[[], bytes]]:
        return self._key(row, Rendering()), lambda: self.read([row])[0]

    def refuse_rejected(self, rejected: Mapping[str, str], keys: Sequence[str]) -> None:
        """Raise an `InputError` that lists the images that an encoder rejected, if there are any.

        `rejected` maps an image's key to the reason, and `keys` holds the key of every image in the dataset.
        """
        names = zip(self.manifest.images, keys, strict=True)
        if flaws := {name: rejected[content] for name, content in names if content in rejected}:
            unreadable = not any(flaw.startswith("has an embedding") for flaw in flaws.values())
            raise InputError(
                f"dataset {self.name!r}: {counted(len(flaws), 'image')} cannot be used; the others' embeddings are "
                f"kept. {SKIP_ADVICE if unreadable else 'Check the model, or delete their rows'}:{listed(flaws)}"
            )

    def _key(self, row: int, rendering: Rendering) -> str:
        return image_key(self.contents[row], self.quirks[row], rendering)


def find_images(
    dataset: Dataset, cache: Cache, *, skip: bool, thorough: bool, meanwhile: Meanwhile = None
) -> ImageSet | None:
    """Return the dataset's images. With `skip`, bad images are left out.

    If `thorough`, the files that are new or changed are hashed and checked, normally by their headers alone. Every
    image is decoded if one is bad, so that the error lists them all; and with `skip`, so that the set of skipped images
    does not depend on the model. Otherwise no file is read, and the result is None unless the index vouches for all.

    Raises:
        MissingInputError: If `thorough`, some images cannot be used, and `skip` is off. The message lists them.
    """
    source, names = dataset.manifest.source, dataset.manifest.files
    if not isinstance(source, Path):
        return ImageSet(dataset, [FileFacts(digest_of(source.recipe(name))) for name in dataset.manifest.images])
    for check in (Check.IMAGE_PIXELS,) if skip else (Check.IMAGE_HEADER, Check.IMAGE_PIXELS):
        index, found = _facts(dataset, source, cache, check, thorough=thorough, meanwhile=meanwhile)
        findings = list(filter(None, found))
        if len(findings) < len(names):
            return None
        if not (flaws := _flaws(dataset, findings)) or (skip and (thorough or len(flaws) < len(names))):
            return ImageSet(dataset, findings, index)
        if not thorough:
            return None
    raise MissingInputError(
        f"dataset {dataset.name!r}: {counted(len(flaws), 'image')} cannot be used. Their paths are relative to "
        f"{source}. {SKIP_ADVICE}:{listed(flaws)}"
    )


def hash_images(dataset: Dataset, cache: Cache, *, thorough: bool) -> dict[str, str]:
    """Return the content hash of each image whose file is there, by name.

    This serves models that read no image, so that they get the same split as those that do, and the same check for
    leaks. Unless `thorough`, only hashes that are already known are given.
    """
    if not isinstance(source := dataset.manifest.source, Path):
        return {}
    return _contents(dataset, _facts(dataset, source, cache, Check.NONE, thorough=thorough)[1])


def _facts(
    dataset: Dataset, folder: Path, cache: Cache, check: Check, *, thorough: bool, meanwhile: Meanwhile = None
) -> tuple[FileIndex, Sequence[FileFacts | None]]:
    """Return the index of a dataset's folder, and each image's facts. Unless `thorough`, unknown ones are None."""
    index, names = cache.file_index(folder), dataset.manifest.files
    if not thorough:  # an empty index spares a `stat` of every file, which is slow on a network disk
        return index, [None] * len(names) if index.is_empty else index.recall(names, check)
    if dataset.manifest.packed:
        unpack(dataset.manifest.packed, folder)
    with events.progress(f"Checking {dataset.name}", len(names), "images", fleeting=True) as meter:
        return index, index.examine(names, check, meter.advance, meanwhile)


def _flaws(dataset: Dataset, findings: Sequence[FileFacts]) -> dict[str, str]:
    return {name: found.flaw for name, found in zip(dataset.manifest.images, findings, strict=True) if found.flaw}


def _contents(dataset: Dataset, findings: Sequence[FileFacts | None]) -> dict[str, str]:
    pairs = zip(dataset.manifest.images, findings, strict=True)
    return {name: found.digest for name, found in pairs if found and not found.flaw}
