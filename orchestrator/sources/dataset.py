"""A dataset as a sweep uses it: its labels, the images that it skips, and its warnings."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from orchestrator.cache.files import MOST_IMAGE_BYTES
from orchestrator.cache.keys import digest_bytes, digest_of
from tasks.account import unused_lines
from tasks.datasets.labels import NO_SPLIT, SPLITS, Split
from tasks.datasets.leaks import Identities, Shared, describe_leaks, find_copies, find_overlap, list_alike
from tasks.datasets.manifest import Manifest
from tasks.datasets.published import differing_counts
from tasks.datasets.spec import require_splits
from tasks.errors import InputError, counted, first_few

_NEEDED: tuple[Split, ...] = ("train", "test")


class Dataset:
    """A named dataset, whose `manifest` lists its images and their labels.

    Args:
        name: The dataset's name in the sweep.
        manifest: All its images.
        skipped: The reason for leaving out each image that cannot be used, by name.
        contents: The hash of each image's content, by name, as far as it is known.

    Attributes:
        digests: The hash of each image's content in the order of the rows, or None where it is not known.
    """

    def __init__(
        self,
        name: str,
        manifest: Manifest,
        skipped: Mapping[str, str] | None = None,
        contents: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.skipped = name, dict(skipped or {})
        self.manifest = manifest.usable(self.skipped, contents or {})
        self.labels = self.manifest.labels
        self.digests = list(map((contents or {}).get, self.manifest.images))
        self._repeats: dict[int, Dataset] = {}
        if self.manifest is manifest:
            return
        try:
            require_splits(self.manifest, [split for split in _NEEDED if len(manifest.labels.rows(split))])
        except InputError as error:
            if not self.skipped:
                raise InputError(f"{error} Identical files count as one.") from None
            raise InputError(
                f"dataset {name!r}: skipping its bad images leaves none for training or none for testing. "
                f"Is its path right?{listed(self.skipped)}"
            ) from None

    def at(self, split_seed: int | None) -> "Dataset":
        """Return the labels and descriptions of one of the repeated splits, or of the dataset itself for None."""
        if split_seed is None:
            return self
        if split_seed not in self._repeats:
            manifest = replace(self.manifest, labels=self.labels.at_seed(split_seed))
            self._repeats[split_seed] = Dataset(self.name, manifest)
        return self._repeats[split_seed]

    def originals(self) -> list["Dataset"]:
        """Return the datasets whose files hold the images. That is only this one, unless it has `train_from`."""
        return [self]

    def each_split(self) -> dict[int | None, "Dataset"]:
        """Return each of the repeated splits by its seed or, if there is only one split, the dataset under None."""
        seeds: list[int | None] = [*self.labels.repeats] or [None]
        return {seed: self.at(seed) for seed in seeds}

    @cached_property
    def labels_key(self) -> str:
        """The hash of the labels and splits."""
        if self.labels.repeats:
            return digest_of([[seed, self.at(seed).labels_key] for seed in self.labels.repeats])
        numbers = self.labels.pairs.astype("<i8").tobytes() + self.labels.splits.tobytes()
        if self.labels.clusters is not None:
            numbers += self.labels.clusters.astype("<i8").tobytes()
        if self.labels.is_drawn:
            numbers += b"drawn"
        return digest_of([self.labels.attrs, self.labels.objs, digest_bytes(numbers)])

    @cached_property
    def description(self) -> dict[str, Any]:
        """The dataset's entry in a run's record. See `orchestrator.runs.record.DataRecord`."""
        if self.labels.repeats:
            splits = {str(seed): self.at(seed).description for seed in self.labels.repeats}
            return next(iter(splits.values())) | {"splits": splits}
        tested = digest_of([self.manifest.images[row] for row in self.labels.rows("test")])[:24]
        return {
            "benchmark": self.manifest.benchmark,
            "images": {split: len(self.labels.rows(split)) for split in SPLITS},
            "test_images": tested,
            "lacking_attr": int(self.labels.lacks_attr.sum()),
            "drawn_pairs": self.labels.drawn_pairs(),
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

    def leaks(self, vectors: Identities = ()) -> list[str]:
        """Describe the test images that are also trained or tuned on. `vectors` identifies any stored vectors."""
        identities = {Shared.CONTENT: self.digests, Shared.VECTOR: vectors, Shared.GROUP: self.manifest.groups}
        return describe_leaks(
            self.name, self.manifest, {shared: known for shared, known in identities.items() if known}
        )

    def unused(self) -> list[str]:
        """Return a line that names what was left of the dataset's files, if anything was."""
        lines = unused_lines(self.manifest.account)
        return [f"Not used of dataset {self.name!r}: {'; '.join(lines)}"] if lines else []

    def _find_warnings(self) -> list[str]:
        found = [*self.manifest.warnings, *self.manifest.split_notes]
        if difference := differing_counts(self.manifest):
            found.append(f"dataset {self.name!r}: {difference}")
        if self.skipped:
            found.append(
                f"dataset {self.name!r}: {counted(len(self.skipped), 'image')} skipped, as `skip_bad_images` allows:"
                + listed(self.skipped)
            )
        if count := int(self.labels.lacks_attr.sum()):
            found.append(
                f"dataset {self.name!r} gives no attribute for {counted(count, 'training image')}, so it serves only "
                "`robustness`, and `weighted_acc` is undefined"
            )
        attrs, objs, affected = self.labels.untrained()
        if attrs or objs:
            found.append(
                f"dataset {self.name!r}: no training image shows {counted(len(attrs), 'attribute')} and "
                f"{counted(len(objs), 'object')}, so they have no primitive. Methods without text get the pair of "
                f"{counted(affected, 'test image')} wrong:"
                + first_few([f"attribute {name}" for name in attrs] + [f"object {name}" for name in objs])
            )
        return [*found, *self._overlap_warnings()]

    def _overlap_warnings(self) -> list[str]:
        """Warn of the copies and groups that are no leaks, as they bring no test image into training."""
        manifest, found = self.manifest, []
        used = [None if s == NO_SPLIT else digest for digest, s in zip(self.digests, self.labels.splits, strict=True)]
        leaks = find_overlap(self.labels, used, "test", ("train", "val"))
        copies = {
            row: other
            for row, other in find_copies(used).items()
            if manifest.images[row] != manifest.images[other] and (row in leaks) == (other in leaks)
        }
        if copies:
            found.append(
                f"dataset {self.name!r}: {counted(len(copies), 'image')} with the same content as another; each counts:"
                + list_alike(manifest, copies)
            )
        if manifest.groups and (shared := find_overlap(self.labels, manifest.groups, "val", ["train"])):
            found.append(
                f"dataset {self.name!r} has {counted(len(shared), 'validation image')} with the same group as a "
                "training image, so settings may be chosen less well. `resplit: true` keeps each group on one side:"
                + list_alike(manifest, shared, manifest.groups)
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
