"""What every dataset format provides."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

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
    """

    images: Sequence[str]
    labels: Labels
    source: Path | DrawnImages
    warnings: Sequence[str] = ()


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
