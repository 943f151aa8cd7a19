"""A dataset as a sweep loads it: its manifest, what is known of its image files, and the keys of its labels."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator import events
from orchestrator.cache.files import MOST_IMAGE_BYTES, Check, File, FileFacts, FileIndex, Meanwhile, content_of
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache, unpack
from orchestrator.sweepfile.schema import Sweep
from tasks.datasets.checks import dataset_warnings, describe_leaks, disputed_pairs
from tasks.datasets.labels import SPLITS, Labels, Manifest, Split
from tasks.datasets.records import join_manifests
from tasks.datasets.spec import require_splits
from tasks.errors import InputError, MissingInputError, counted, first_few

SKIP_ADVICE = "Restore them, or set `skip_bad_images: true` to go on without them"
_UNKNOWN = FileFacts(flaw="has not been examined")


@dataclass(eq=False)
class Dataset:
    """A named dataset.

    Attributes:
        name: The dataset's name in the sweep.
        manifest: The images that are used, and their labels.
        skipped: The reason for leaving out each image that cannot be used, by name.
        facts: What was found in each image file, by the hash of its content. It is empty unless they were checked.
        index: The index in which the files were hashed, if they were.
        parts: With `train_from`, the dataset that is trained on and the one that is tested.
    """

    name: str
    manifest: Manifest
    skipped: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, FileFacts] = field(default_factory=dict)
    index: FileIndex | None = None
    parts: Sequence["Dataset"] = ()

    @staticmethod
    def join(parts: Sequence["Dataset"]) -> "Dataset":
        """Return the only one of `parts`, or the first's training and validation images with the second's test ones."""
        if len(parts) == 1:
            return parts[0]
        fitted, tested = parts
        skipped = {f"{fitted.name}:{name}": why for name, why in fitted.skipped.items()} | dict(tested.skipped)
        manifest = join_manifests(fitted.manifest, tested.manifest, fitted.name)
        return Dataset(tested.name, manifest, skipped, {**fitted.facts, **tested.facts}, parts=parts)

    def without(self, skipped: Mapping[str, str]) -> "Dataset":
        """Return the dataset without some images, as `Manifest.without` does. `skipped` has the reason for each."""
        if (manifest := self.manifest.without(skipped)) is self.manifest:
            return self
        try:
            require_splits(manifest, [split for split in SPLITS[::2] if len(self.labels.rows(split))])
        except InputError as error:
            if not skipped:
                raise InputError(f"{error} Identical files count as one.") from None
            raise InputError(
                f"dataset {self.name!r}: skipping its bad images leaves none for training or none for testing. "
                f"Is its path right?{listed(skipped)}"
            ) from None
        return replace(self, manifest=manifest, skipped={**self.skipped, **skipped})

    @property
    def labels(self) -> Labels:
        """Each image's pair and split."""
        return self.manifest.labels

    def originals(self) -> Sequence["Dataset"]:
        """Return the datasets whose files hold the images. That is only this one, unless it has `train_from`."""
        return self.parts or [self]

    def at(self, split_seed: int | None) -> "Dataset":
        """Return the dataset with one of its repeated splits, or as it is for None."""
        return self if split_seed is None else self.each_split[split_seed]

    @cached_property
    def each_split(self) -> Mapping[int | None, "Dataset"]:
        """Each of the repeated splits by its seed or, if there is only one split, the dataset under None."""
        seeds = self.manifest.seeds
        return {seed: replace(self, manifest=self.manifest.at_seed(seed)) for seed in seeds} if seeds else {None: self}

    @cached_property
    def labels_key(self) -> str:
        """The hash of the labels, splits and groups."""
        if (labels := self.labels).repeats:
            return digest_of([[seed, repeat.labels_key] for seed, repeat in self.each_split.items()])
        numbers = labels.pairs.astype("<i8").tobytes() + labels.splits.tobytes()
        if labels.clusters is not None:
            numbers += labels.clusters.astype("<i8").tobytes()
        if labels.is_drawn:
            numbers += b"drawn"
        if labels.groups is not None:
            numbers += b"groups" + labels.groups.astype("<i8").tobytes()
        return digest_of([labels.attrs, labels.objs, digest_bytes(numbers)])

    @cached_property
    def description(self) -> dict[str, Any]:
        """The dataset's entry in a run's record. See `orchestrator.runs.record.DataRecord`."""
        if self.manifest.seeds:
            splits = {str(seed): repeat.description for seed, repeat in self.each_split.items()}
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

    @cached_property
    def warnings(self) -> list[str]:
        """What the user should know before trusting results on this dataset, other than its `leaks`."""
        about = f"dataset {self.name!r}: {counted(len(self.skipped), 'image')} skipped, as `skip_bad_images` allows:"
        return [*dataset_warnings(self.name, self.manifest), *([about + listed(self.skipped)] if self.skipped else ())]

    @cached_property
    def leaks(self) -> list[str]:
        """Messages on test images that are also trained or tuned on, and on pairs that may not really be seen."""
        return [*describe_leaks(self.name, self.manifest, {}).values(), *disputed_pairs(self.name, self.manifest)]

    @cached_property
    def digests(self) -> list[Any]:
        """The hash of each image's content, or None where it is not known."""
        return self.manifest.table["digest"].to_list()

    def home(self, row: int) -> "Dataset":
        """Return the one of the `originals` that has an image."""
        return self.parts[0 if self.manifest.table["borrowed"][int(row)] else 1] if self.parts else self

    def locate(self, row: int) -> File:
        """Return where an image's hashed file is. An image that orch draws has no file, so its bytes are given."""
        home, name = self.home(row), self.manifest.files[row]
        if isinstance(home.manifest.source, Path):
            return home.index.locate(name) if home.index else None
        return home.manifest.source.read(name)

    def path(self, row: int) -> str:
        """Return the path of an image's file, or the recipe of an image that orch draws."""
        source, file = self.home(row).manifest.source, self.manifest.files[row]
        return os.path.join(source, file) if isinstance(source, Path) else source.recipe(file)  # noqa: PTH118

    def same_image(self, row: int, other: "Dataset", other_row: int) -> bool:
        """Return whether another dataset's image has this one's content or, if that is not known, its path."""
        if self.digests[row] and other.digests[other_row]:
            return self.digests[row] == other.digests[other_row]
        return os.path.normpath(self.path(row)) == os.path.normpath(other.path(other_row))

    def image(self, row: int) -> tuple[str, Callable[[], bytes]] | None:
        """Return a hash that identifies an image and a function that reads it; None if it is missing or too large."""
        if self.facts or not isinstance(self.home(row).manifest.source, Path):
            return self.digests[row] or digest_of(self.path(row)), lambda: content_of(self.locate(row)) or b""
        if not os.path.isfile(path := Path(self.path(row))) or (status := path.stat()).st_size > MOST_IMAGE_BYTES:  # noqa: PTH113
            return None
        return digest_of([str(path), status.st_size, status.st_ctime_ns, "as viewed"]), path.read_bytes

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


def listed(flaws: Mapping[str, str]) -> str:
    """Format images and their flaws, one per line. A list that is cut short shows each kind of flaw first."""
    turns: defaultdict[str, Iterator[int]] = defaultdict(count)
    names = sorted(flaws, key=lambda name: next(turns[flaws[name]]))
    return first_few([f"{name} {flaws[name]}" for name in names], limit=20)


class DatasetLoader:
    """Loads the datasets of one sweep. Each is read once, even if others train on it.

    If `thorough`, a method may download, unpack and read files. Otherwise it uses only what is already known. With
    `quick`, a dataset that is slow to open is not opened.
    """

    def __init__(self, sweep: Sweep, cache: Cache, *, quick: bool = False) -> None:
        self._sweep, self._cache, self._quick = sweep, cache, quick
        self._read: dict[str, Dataset] = {}

    def labels(self, name: str, *, thorough: bool) -> Dataset:
        """Return a dataset with all the images that its files list, or raise an `InputError`. No image is opened."""
        spec = self._sweep.datasets[name]
        if spec.train_from is None:
            return self._own_labels(name, spec.needed_splits, thorough)
        fitted = self._own_labels(spec.train_from, ["train"], thorough)
        return Dataset.join([fitted, self._own_labels(name, ["test"], thorough)])

    def examined(self, dataset: Dataset, *, as_images: bool, thorough: bool, meanwhile: Meanwhile) -> Dataset | None:
        """Return a dataset with the hash of each file that is there, from which its split and its leaks follow.

        With `as_images`, the files must be usable images, and the result is None if only being `thorough` could tell.
        Normally only the headers of new files are checked. Every image is decoded if one is bad, so that the error
        lists them all; and under `skip_bad_images`, so that the set of skipped images does not depend on the model.

        Raises:
            InputError: If some images cannot be used, and the sweep does not allow skipping them.
        """
        parts = []
        for part in dataset.originals():
            may_skip = self._sweep.skips_bad_images(part.name)
            check = Check.IMAGE_PIXELS if may_skip else Check.IMAGE_HEADER
            found, flaws = self._examine(part, check if as_images else Check.NONE, thorough, meanwhile)
            if not thorough and (_UNKNOWN.flaw in flaws.values() or (flaws and not (may_skip and found.facts))):
                return None
            if flaws and not may_skip:
                _, flaws = self._examine(part, Check.IMAGE_PIXELS, thorough, None)
                raise MissingInputError(
                    f"dataset {part.name!r}: {counted(len(flaws), 'image')} cannot be used. Their paths are relative "
                    f"to {part.manifest.source}. {SKIP_ADVICE}:{listed(flaws)}"
                )
            parts.append(found.without(flaws))
        return Dataset.join(parts)

    def _own_labels(self, name: str, needed: Collection[Split], thorough: bool) -> Dataset:
        if name not in self._read:
            spec = self._sweep.datasets[name]
            if self._quick and spec.is_slow_to_open:
                raise MissingInputError(f"dataset {name!r}: a dry run does not open it. `orch data check` does.")
            if thorough:
                spec.download()
            manifest = spec.load(needed)
            if manifest.packed:
                manifest = replace(manifest, source=self._cache.unpacked_folder(manifest.packed))
            self._read[name] = Dataset(name, manifest)
        require_splits(self._read[name].manifest, needed)
        return self._read[name]

    def _examine(
        self, dataset: Dataset, check: Check, thorough: bool, meanwhile: Meanwhile
    ) -> tuple[Dataset, dict[str, str]]:
        """Return a dataset with what was found in its files, and the flaw of each image that is not usable."""
        manifest, source, files, index = dataset.manifest, dataset.manifest.source, dataset.manifest.files, None
        if not isinstance(source, Path):
            found = [FileFacts(digest_of(source.recipe(name))) for name in files]
        elif thorough:
            if manifest.packed:
                unpack(manifest.packed, source)
            with events.progress(f"Checking {dataset.name}", len(files), "images", fleeting=True) as meter:
                found = (index := self._cache.file_index(source)).examine(files, check, meter.advance, meanwhile)
        else:  # an empty index spares a `stat` of every file, which is slow on a network disk
            index = self._cache.file_index(source)
            known = [None] * len(files) if index.is_empty else index.recall(files, check)
            found = [each or _UNKNOWN for each in known]
        table = manifest.table.with_columns(digest=pl.Series([each.digest or None for each in found], dtype=pl.String))
        facts = {each.digest: each for each in found if each.digest} if check else {}
        flaws = {name: each.flaw for name, each in zip(manifest.images, found, strict=True) if check and each.flaw}
        return Dataset(dataset.name, replace(manifest, table=table), facts=facts, index=index), flaws
