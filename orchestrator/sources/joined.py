"""A dataset with `train_from`: its own test images, joined with another dataset's training and validation images."""

from collections.abc import Callable, Sequence

from orchestrator.cache.files import HashedFile
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.images import ImageSet
from tasks.datasets.transfer import borrowed_name, join_manifests
from tasks.images.deep import PixelRange


class Joined(Dataset):
    """The training and validation images of `fitted`, followed by the test images of `tested`.

    Attributes:
        parts: The two datasets, each with the rows that are taken from it.
    """

    def __init__(self, fitted: Dataset, tested: Dataset) -> None:
        manifest, rows = join_manifests(fitted.manifest, tested.manifest, fitted.name)
        Dataset.__init__(self, tested.name, manifest)
        self.fitted, self.tested, self.parts = fitted, tested, list(zip((fitted, tested), rows, strict=True))
        self.skipped = {borrowed_name(fitted.name, name): why for name, why in fitted.skipped.items()} | tested.skipped
        self._origins = [(part, row) for part, rows in self.parts for row in rows]
        self.digests = [part.digests[row] for part, row in self._origins]

    def originals(self) -> list[Dataset]:
        return [self.fitted, self.tested]

    def image(self, row: int) -> tuple[str, Callable[[], bytes]] | None:
        part, part_row = self._origins[row]
        return part.image(part_row)


class JoinedImages(Joined, ImageSet):  # type: ignore[misc]  # `image` of two image sets never gives None
    """Two joined datasets whose images have been hashed and checked."""

    def __init__(self, fitted: ImageSet, tested: ImageSet) -> None:
        super().__init__(fitted, tested)
        self._files = [(fitted if part is fitted else tested, row) for part, row in self._origins]
        self.contents = [part.contents[row] for part, row in self._files]
        self.quirks = [part.quirks[row] for part, row in self._files]
        self.ranges = [part.ranges[row] for part, row in self._files]
        self._training_ranges = fitted.training_ranges()

    def training_ranges(self) -> list[PixelRange]:
        return self._training_ranges

    def read(self, rows: Sequence[int]) -> list[bytes]:
        return [part.read([row])[0] for part, row in map(self._files.__getitem__, rows)]

    def locate(self, rows: Sequence[int]) -> list[HashedFile | bytes]:
        return [part.locate([row])[0] for part, row in map(self._files.__getitem__, rows)]
