"""Loading a sweep's datasets: first their labels, and then what is known of their image files."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import polars as pl

from orchestrator import events
from orchestrator.cache.files import Check, FileFacts, Meanwhile
from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.cache.unpacked import unpack
from orchestrator.sources.dataset import SKIP_ADVICE, Dataset, listed
from orchestrator.sweepfile.schema import Sweep
from tasks.datasets.labels import Split
from tasks.datasets.spec import require_splits
from tasks.errors import MissingInputError, counted
from tasks.memory import collector_paused

_UNKNOWN = FileFacts(flaw="has not been examined")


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
            with collector_paused():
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
