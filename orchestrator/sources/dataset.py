"""A dataset of a sweep: its labels, and its images' identity and content."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from orchestrator.cache.files import FileIndex
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache
from orchestrator.terminal.reporter import Reporter
from tasks.datasets.base import Manifest
from tasks.datasets.labels import SPLITS
from tasks.errors import InputError, MissingInputError, counted, first_few


class Dataset:
    """A manifest, with its images' content hashes in `contents` once those are known."""

    def __init__(self, name: str, manifest: Manifest, cache: Cache) -> None:
        self.name, self.manifest, self.labels, self._cache = name, manifest, manifest.labels, cache
        self.contents: list[str] | None = None

    @cached_property
    def labels_key(self) -> str:
        """The hash of the labels and splits."""
        numbers = self.labels.pairs.astype("<i8").tobytes() + self.labels.splits.tobytes()
        return digest_of([self.labels.attrs, self.labels.objs, digest_bytes(numbers)])

    def recall_contents(self) -> None:
        """Find the images' hashes if that takes no reading."""
        source, names = self.manifest.source, self.manifest.images
        if not isinstance(source, Path):
            self.contents = [digest_of(source.recipe(name)) for name in names]
        elif len(known := list(filter(None, self._index.known(names)))) == len(names):
            self.contents = known

    def hash_contents(self, reporter: Reporter) -> None:
        """Find the images' hashes, reading the files that are new or changed.

        Raises:
            InputError: Listing the images that cannot be read.
        """
        source, names = self.manifest.source, self.manifest.images
        if not isinstance(source, Path):
            return self.recall_contents()
        with reporter.meter(f"Checking {self.name}", len(names), "images", fleeting=True) as meter:
            digests, problems = self._index.digests(names, meter.advance)
        if problems:
            raise MissingInputError(
                f"dataset {self.name!r}: {counted(len(problems), 'image')} cannot be used. Their paths are relative "
                f"to {source}. Restore them, or correct or delete their rows:"
                + first_few([f"{name} {problem}" for name, problem in problems.items()])
            )
        self.contents = list(filter(None, digests))
        return None

    def read(self, rows: Sequence[int]) -> list[bytes]:
        """The image files of these rows, exactly as they were hashed."""
        source, names = self.manifest.source, [self.manifest.images[row] for row in rows]
        if not isinstance(source, Path):
            return [source.read(name) for name in names]
        files = []
        for name in names:
            if (content := self._index.read(name)) is None:
                raise InputError(f"{source / name} changed or went away during the run. Run again.")
            files.append(content)
        return files

    def warnings(self) -> list[str]:
        """What the user should know before trusting this dataset's numbers."""
        found = [*self.manifest.warnings]
        attrs, objs, affected = self.labels.untrained()
        if attrs or objs:
            found.append(
                f"dataset {self.name!r}: no training image shows {counted(len(attrs), 'attribute')} and "
                f"{counted(len(objs), 'object')}, so they have no primitive. Methods that need one get the pair of "
                f"{counted(affected, 'test image')} wrong:"
                + first_few([f"attribute {name}" for name in attrs] + [f"object {name}" for name in objs])
            )
        if copies := self._copies():
            found.append(
                f"dataset {self.name!r}: {counted(len(copies), 'image')} with the same content as another; "
                f"each counts:{first_few(copies)}"
            )
        return found

    def _copies(self) -> list[str]:
        """Equal content under two paths, those that cross splits first."""
        names, splits = self.manifest.images, self.labels.splits
        first: dict[str, int] = {}
        twins = [(first.setdefault(content, row), row) for row, content in enumerate(self.contents or ())]
        twins = sorted((t for t in twins if names[t[0]] != names[t[1]]), key=lambda t: splits[t[0]] == splits[t[1]])
        return [" = ".join(f"{names[row]} ({SPLITS[splits[row]]})" for row in rows) for rows in twins]

    @cached_property
    def _index(self) -> FileIndex:
        assert isinstance(self.manifest.source, Path)
        return self._cache.file_index(self.manifest.source)
