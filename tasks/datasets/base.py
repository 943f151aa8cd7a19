"""The interface of a dataset format, and the manifest of images and labels that a format returns."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

from tasks.datasets.labels import Labels
from tasks.datasets.prompts import Prompts
from tasks.spec import Spec


class DrawnImages(Protocol):
    """A source of images that are generated on demand and have no files."""

    def recipe(self, name: str) -> str:
        """Return a string that fully determines the content of the named image."""

    def read(self, name: str) -> bytes:
        """Return the named image, encoded as the bytes of an image file."""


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
        split_anew: A function that redoes the split without the given images. None unless orch made the split.
    """

    images: Sequence[str]
    labels: Labels
    source: Path | DrawnImages
    warnings: Sequence[str] = ()
    paths: Sequence[str] | None = None
    benchmark: str | None = None
    split_anew: Callable[[Collection[str]], "Manifest"] | None = field(default=None, compare=False)

    @property
    def made_split(self) -> bool:
        """Whether orch made the split, because the dataset came without one."""
        return self.split_anew is not None

    @property
    def files(self) -> Sequence[str]:
        """The path or name under which `source` has each image."""
        return self.images if self.paths is None else self.paths

    def without(self, images: Collection[str]) -> "Manifest":
        """Return a manifest without the given images.

        If orch made the split, the split is redone as if those images had never been listed.
        """
        kept = self.select([row for row, image in enumerate(self.images) if image not in images])
        return replace(self.split_anew(images), paths=kept.paths) if self.split_anew and kept.images else kept

    def select(self, rows: Sequence[int]) -> Self:
        """Return a manifest of only the images at the given positions."""
        images, paths = ([names[row] for row in rows] for names in (self.images, self.files))
        return replace(self, images=images, paths=paths, labels=self.labels.select(rows))


class DatasetSpec(Spec, ABC):
    """A dataset's entry in a sweep file. If it omits `skip_bad_images`, the sweep's setting applies."""

    format: str
    skip_bad_images: bool | None = None
    prompts: Prompts = Prompts()

    @abstractmethod
    def load(self) -> Manifest:
        """Read the dataset's labels and return its manifest. No image is opened.

        Raises:
            InputError: If the labels are missing or malformed.
        """


def image_name(text: str) -> str:
    r"""Normalise an image's path, so that spellings such as `./a/b.jpg` and `a\b.jpg` give the same name."""
    return posixpath.normpath(text.strip().replace("\\", "/"))
