"""The manifest of a dataset: its images, where they are, and their labels."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

from tasks.account import Item
from tasks.datasets.labels import Labels
from tasks.errors import InputError, first_few


class DrawnImages(Protocol):
    """A source of images that are generated on demand and have no files."""

    def recipe(self, name: str) -> str:
        """Return a string that fully determines the content of the named image."""

    def read(self, name: str) -> bytes:
        """Return the named image, encoded as the bytes of an image file."""


class PackedImages(Protocol):
    """Images that lie inside other files, from which they must be unpacked before they can be read."""

    @property
    def archives(self) -> Sequence[Path]:
        """The files that hold the images."""

    @property
    def column(self) -> str:
        """The part of those files that holds the images."""

    def unpack(self, folder: Path) -> None:
        """Write each image to its path under `folder`."""


@dataclass(frozen=True)
class Manifest:
    """A dataset's images and labels.

    Attributes:
        images: Each image's name, as normalised by `image_name`.
        labels: Each image's pair and split.
        source: The folder that the images' paths are relative to, or the object that generates the images.
        warnings: What the user should know about how the dataset was read.
        paths: Each image's path relative to the folder. None means that the names are the paths.
        benchmark: The name of the published dataset that this one seems to be, if any.
        origin: The file or folder from which the labels were read, for messages.
        groups: Each image's patient, product, video or the like, if the dataset names those.
        packed: What holds the images, if they have no files of their own.
        account: What was used and what was left of the files, tables, columns and rows that the user gave.
        split_notes: What the user should know about a split that orch made.
        splitter: The function that made the split, if orch made it. It takes a manifest and its `contents`, as
            `usable` describes them.
        trains_on: The name of the other dataset from which the training and validation images come, if there is one.
        accepts_leaks: Whether test images that are also trained on get a warning in place of an error.
        lacking_attr: For messages, where the files list each training image that has no attribute.
    """

    images: Sequence[str]
    labels: Labels
    source: Path | DrawnImages
    warnings: Sequence[str] = ()
    paths: Sequence[str] | None = None
    benchmark: str | None = None
    origin: str = field(default="", compare=False)
    groups: Sequence[str] | None = None
    packed: PackedImages | None = None
    account: Sequence[Item] = ()
    split_notes: Sequence[str] = ()
    splitter: Callable[["Manifest", Mapping[str, str]], "Manifest"] | None = field(default=None, compare=False)
    trains_on: str | None = None
    accepts_leaks: bool = False
    lacking_attr: Sequence[str] = ()

    @property
    def made_split(self) -> bool:
        """Whether orch made the split."""
        return self.splitter is not None

    @property
    def files(self) -> Sequence[str]:
        """The path or name under which `source` has each image."""
        return self.images if self.paths is None else self.paths

    def usable(self, bad: Collection[str], contents: Mapping[str, str]) -> "Manifest":
        """Return the manifest as it is once the images' files have been looked at.

        If orch made the split, it is made again: as if the bad images had never been listed, and with identical files
        on one side.

        Args:
            bad: The names of the images to leave out.
            contents: The hash of each image's content, by name, as far as it is known.
        """
        kept = self.select([row for row, image in enumerate(self.images) if image not in bad]) if bad else self
        if not self.splitter or not kept.images or (not bad and len(set(contents.values())) == len(contents)):
            return kept
        return self.splitter(replace(kept, labels=kept.labels.compacted()) if bad else kept, contents)

    def require_attrs(self, needed_by: str, advice: str = "") -> None:
        """Raise an `InputError` if a training image has no attribute. `needed_by` names what cannot do without."""
        if self.lacking_attr:
            raise InputError(
                f"{self.origin}: {needed_by} needs the attribute of every training image. {advice}Fill these in, or "
                f"leave them out, as a table's `skip_unlabelled: true` does:{first_few(self.lacking_attr)}"
            )

    def select(self, rows: Sequence[int]) -> Self:
        """Return a manifest of only the images at the given positions."""
        images, paths = ([names[row] for row in rows] for names in (self.images, self.files))
        groups = None if self.groups is None else [self.groups[row] for row in rows]
        return replace(self, images=images, paths=paths, groups=groups, labels=self.labels.select(rows))


def image_name(text: str) -> str:
    r"""Normalise an image's path, so that spellings such as `./a/b.jpg` and `a\b.jpg` give the same name."""
    return posixpath.normpath(text.strip().replace("\\", "/"))
