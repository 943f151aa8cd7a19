"""Loading a sweep's datasets: first their labels, and then what is known of their images."""

from collections.abc import Callable, Collection
from dataclasses import replace

from orchestrator.cache.files import Meanwhile
from orchestrator.cache.store import Cache
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.images import ImageSet, find_images, hash_images
from orchestrator.sources.joined import Joined, JoinedImages
from orchestrator.sweepfile.schema import Sweep
from tasks.datasets.labels import Split
from tasks.datasets.spec import require_splits
from tasks.errors import MissingInputError
from tasks.memory import collector_paused


class DatasetLoader:
    """Loads the datasets of one sweep. Each is read once, even if others train on it.

    If `thorough`, a method may download, unpack and read files. Otherwise it uses only what is already known. With
    `quick`, a dataset that is slow to open is not opened.
    """

    def __init__(self, sweep: Sweep, cache: Cache, *, quick: bool = False) -> None:
        self._sweep, self._cache, self._quick = sweep, cache, quick
        self._read: dict[str, Dataset] = {}
        self._contents: dict[Dataset, dict[str, str]] = {}

    def labels(self, name: str, *, thorough: bool) -> Dataset:
        """Return a dataset with all the images that its files list. No image is opened.

        Raises:
            InputError: If the labels are missing or malformed.
        """
        if (other := self._sweep.datasets[name].train_from) is None:
            return self._unjoined_labels(name, self._sweep.datasets[name].needed_splits, thorough=thorough)
        fitted = self._unjoined_labels(other, ["train"], thorough=thorough)
        return Joined(fitted, self._unjoined_labels(name, ["test"], thorough=thorough))

    def images(self, dataset: Dataset, *, thorough: bool, meanwhile: Meanwhile = None) -> ImageSet | None:
        """Return a dataset's images, hashed and checked, or None if that is not known without being `thorough`.

        Raises:
            InputError: If some images cannot be used, and the sweep does not allow skipping them.
        """
        if isinstance(dataset, Joined):
            fitted, tested = (self.images(part, thorough=thorough, meanwhile=meanwhile) for part in dataset.originals())
            return JoinedImages(fitted, tested) if fitted and tested else None
        skip = self._sweep.skips_bad_images(dataset.name)
        return find_images(dataset, self._cache, skip=skip, thorough=thorough, meanwhile=meanwhile)

    def without(self, dataset: Dataset, absent: Callable[[], dict[str, str]], *, thorough: bool) -> Dataset:
        """Return a dataset as a model that reads no image uses it.

        If the sweep allows skipping, the images that `absent` gives, each with the reason, are left out.
        """
        skipped = absent() if self._sweep.skips_bad_images(dataset.name) else {}
        if isinstance(dataset, Joined):  # its parts have been hashed, each in its own folder
            known = zip(dataset.manifest.images, dataset.digests, strict=True)
            contents = {name: digest for name, digest in known if digest}
            return Dataset(dataset.name, dataset.manifest, skipped, contents) if skipped else dataset
        if dataset not in self._contents:
            self._contents[dataset] = hash_images(dataset, self._cache, thorough=thorough)
        contents = {name: digest for name, digest in self._contents[dataset].items() if name not in skipped}
        return Dataset(dataset.name, dataset.manifest, skipped, contents) if skipped or contents else dataset

    def _unjoined_labels(self, name: str, needed: Collection[Split], *, thorough: bool) -> Dataset:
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
