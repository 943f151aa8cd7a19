"""A dataset as a sweep uses it: its labels, the images that it skips, and its warnings."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from orchestrator.cache.files import MOST_IMAGE_BYTES
from orchestrator.cache.keys import digest_bytes, digest_of
from tasks.datasets.base import Manifest
from tasks.datasets.labels import SPLITS
from tasks.datasets.published import differing_counts
from tasks.errors import InputError, counted, first_few


class Dataset:
    """A named dataset, whose `manifest` lists its images and their labels.

    `skipped` maps the name of each image that is left out of the manifest to the reason.
    """

    def __init__(self, name: str, manifest: Manifest, skipped: Mapping[str, str] | None = None) -> None:
        self.name, self.skipped = name, dict(skipped or {})
        if self.skipped:
            manifest = manifest.without(self.skipped)
            if not len(manifest.labels.rows("train")) or not len(manifest.labels.rows("test")):
                raise InputError(
                    f"dataset {name!r}: skipping its bad images leaves none for training or none for testing. "
                    f"Is its path right?{listed(self.skipped)}"
                )
        self.manifest, self.labels = manifest, manifest.labels

    @cached_property
    def labels_key(self) -> str:
        """The hash of the labels and splits."""
        numbers = self.labels.pairs.astype("<i8").tobytes() + self.labels.splits.tobytes()
        return digest_of([self.labels.attrs, self.labels.objs, digest_bytes(numbers)])

    @cached_property
    def description(self) -> dict[str, Any]:
        """The dataset's entry in a run's record.

        Two results can be compared image by image if their `test_images` hashes are equal.
        """
        tested = digest_of([self.manifest.images[row] for row in self.labels.rows("test")])[:24]
        return {
            "benchmark": self.manifest.benchmark,
            "images": {split: len(self.labels.rows(split)) for split in SPLITS},
            "test_images": tested,
            "labels": f"{digest_of([tested, self.labels_key])[:24]}.parquet",
        }

    def image(self, row: int) -> tuple[str, Callable[[], bytes]] | None:
        """Return a hash that identifies an image and a function that reads it; None if it is missing or too large."""
        source, name = self.manifest.source, self.manifest.files[row]
        if not isinstance(source, Path):
            return digest_of(source.recipe(name)), partial(source.read, name)
        if not os.path.isfile(path := source / name) or (status := path.stat()).st_size > MOST_IMAGE_BYTES:  # noqa: PTH113
            return None
        return digest_of([str(path), status.st_size, status.st_ctime_ns, "as viewed"]), path.read_bytes

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings that the user should read before trusting results on this dataset."""
        return self._find_warnings()

    def _find_warnings(self) -> list[str]:
        found = [*self.manifest.warnings]
        if difference := differing_counts(self.manifest):
            found.append(f"dataset {self.name!r}: {difference}")
        if self.skipped:
            found.append(
                f"dataset {self.name!r}: {counted(len(self.skipped), 'image')} skipped, as `skip_bad_images` allows:"
                + listed(self.skipped)
            )
        attrs, objs, affected = self.labels.untrained()
        if attrs or objs:
            found.append(
                f"dataset {self.name!r}: no training image shows {counted(len(attrs), 'attribute')} and "
                f"{counted(len(objs), 'object')}, so they have no primitive. Methods that need one get the pair of "
                f"{counted(affected, 'test image')} wrong:"
                + first_few([f"attribute {name}" for name in attrs] + [f"object {name}" for name in objs])
            )
        return found


def listed(flaws: Mapping[str, str]) -> str:
    """Format images and their flaws, one per line. A list that is cut short shows each kind of flaw first."""
    ranks: Counter[str] = Counter()
    lines = []
    for name, flaw in flaws.items():
        ranks[flaw] += 1
        lines.append((ranks[flaw], f"{name} {flaw}"))
    return first_few([line for _, line in sorted(lines, key=lambda line: line[0])], limit=20)
