"""What every dataset format provides."""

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
    """Images that are made on demand, and have no files."""

    def recipe(self, name: str) -> str:
        """A text that determines the image's content."""

    def read(self, name: str) -> bytes:
        """The image, in a file format."""


@dataclass(frozen=True)
class Manifest:
    """A dataset's images and labels.

    Attributes:
        images: Each image's name, as `image_name` spells it.
        labels: Their labels.
        source: The folder that the names are relative to, or what draws the images.
        warnings: What the user should know about how the dataset was read.
        paths: Where each image lies, relative to the folder, if that is not its name.
        benchmark: Which published dataset this seems to be.
        split_anew: If the split is orch's own, what makes it again without some of the images.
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
        """Whether the split is orch's own."""
        return self.split_anew is not None

    @property
    def files(self) -> Sequence[str]:
        """What to ask the source for, for each image."""
        return self.images if self.paths is None else self.paths

    def without(self, images: Collection[str]) -> "Manifest":
        """Return the manifest that lacks some images. A made split is made as if they had never been listed."""
        kept = self.select([row for row, image in enumerate(self.images) if image not in images])
        return replace(self.split_anew(images), paths=kept.paths) if self.split_anew and kept.images else kept

    def select(self, rows: Sequence[int]) -> Self:
        """The manifest of some of the images."""
        images, paths = ([names[row] for row in rows] for names in (self.images, self.files))
        return replace(self, images=images, paths=paths, labels=self.labels.select(rows))


class DatasetSpec(Spec, ABC):
    """A dataset's entry in a sweep file. Where `skip_bad_images` is not given, the sweep's counts."""

    format: str
    skip_bad_images: bool | None = None
    prompts: Prompts = Prompts()

    @abstractmethod
    def load(self) -> Manifest:
        """Read the labels, but no image.

        Raises:
            InputError: If they are missing or malformed.
        """


def image_name(text: str) -> str:
    r"""One spelling for all the ways to write a path, such as `./a/b.jpg` and `a\b.jpg`."""
    return posixpath.normpath(text.strip().replace("\\", "/"))
