"""The source for a `precomputed` model, whose vectors come from a user's file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.joined import Joined
from tasks.datasets.leaks import find_copies
from tasks.datasets.transfer import borrowed_name
from tasks.diagnostics import equal_vectors
from tasks.embeddings import Embeddings
from tasks.encoders.embedding_file import EmbeddingFile, nearly_equal
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError
from tasks.likeness import Typical


class PrecomputedSource(Source):
    """The embeddings of one dataset in a user's file. A dataset with `train_from` may have them in two.

    `without` is `DatasetLoader.without`, which leaves out the images that have no vector if the sweep allows that.
    """

    def __init__(
        self,
        spec: PrecomputedSpec,
        dataset: Dataset,
        cache: Cache,
        without: Callable[[Dataset, Callable[[], dict[str, str]]], Dataset],
    ) -> None:
        traits, self._curvature = spec.describe(dataset.name)
        self.file, self._must_look_alike = spec.file_for(dataset.name), False

        def present(part: Dataset, file: EmbeddingFile) -> Dataset:
            flaw = f"has no embedding in {file.path}"
            return without(part, lambda: dict.fromkeys(file.lacking(part.manifest.images), flaw))

        if isinstance(dataset, Joined) and not self._holds_both(dataset):
            files = [spec.file_for(dataset.fitted.name), self.file]
            self._require_compatible(spec, dataset, files[0])
            is_vouched = files[0].path == self.file.path or all(file.model_key() for file in files)
            self._must_look_alike = not spec.same_model and not is_vouched
            dataset = Joined(present(dataset.fitted, files[0]), present(dataset.tested, files[1]))
            names = [[part.manifest.images[row] for row in rows] for part, rows in dataset.parts]
        elif isinstance(dataset, Joined):
            dataset = present(Joined(*(without(part, dict) for part in dataset.originals())), self.file)
            files, names = [self.file], [list(dataset.manifest.images)]
        else:
            dataset = present(dataset, self.file)
            files, names = [self.file], [list(dataset.manifest.images)]
        super().__init__(dataset, traits, cache)
        self._parts = list(zip(files, names, strict=True))
        self._digests = self._current_digests()
        self._keys: dict[str, str] = {}
        self._kept: Embeddings | None = None  # by `check`, until `embeddings` hands them over

    def key_with(self, labels_key: str) -> str:
        if labels_key not in self._keys:
            images = list(self.dataset.manifest.images)
            self._keys[labels_key] = digest_of(
                [self._digests, self.traits.geometry, self._curvature, images, labels_key]
            )
        return self._keys[labels_key]

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        kept, self._kept = self._kept, None
        if kept and list(kept.layers) == list(layers):
            return kept
        inner = {layer: self._images(layer) for layer in layers}
        return Embeddings(self.dataset.labels, self._images(None), self.traits.geometry, self._curvature, inner)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        with self._unchanged():
            return self.file.texts(prompts)

    def describe(self) -> dict[str, Any]:
        about = {"revision": f"sha256:{self._digests}", "geometry": self.traits.geometry, "curvature": self._curvature}
        return about | {"layers": list(self.traits.layers)} if self.traits.layers else about

    def model_key(self) -> str | None:
        return self.file.model_key()

    def leaks(self, *, thorough: bool = False) -> list[str]:
        firsts = self._noted_equal_rows((lambda: self._images(None)) if thorough else None)
        rows = range(len(self.dataset.manifest.images))
        return self.dataset.leaks([firsts.get(row, row) for row in rows] if firsts else ())

    def check(self, units: Sequence[WorkUnit], *, keep: bool = False) -> None:
        """Raise an `InputError` if a vector that the work units need is missing from the file or is unusable.

        The images' vectors are searched for `leaks` too. With `keep`, they stay in memory until they are asked for.
        """
        embeddings = self.embeddings_for(units)
        self._noted_equal_rows(lambda: embeddings.vectors)
        width, self._kept = embeddings.vectors.shape[1], embeddings if keep else None
        if (prompts := self.prompts(units)) and (text_width := self.texts(prompts).shape[1]) != width:
            raise InputError(
                f"{self.file.path}: `image_embeddings` is {width} wide and `text_embeddings` {text_width}. "
                "Save both from the model's shared space."
            )

    def _noted_equal_rows(self, read: Callable[[], NDArray[np.float32]] | None) -> dict[int, int]:
        """Return the `_equal_rows` that the cache has noted. If it has none, they are found from `read()`, if given."""
        key = digest_of(["equal vectors", self._digests, list(self.dataset.manifest.images)])
        if (equal := self.cache.read_note(key)) is None and read:
            self.cache.write_note(key, equal := list(self._equal_rows(read()).items()))
        return dict(equal or ())

    def _equal_rows(self, vectors: NDArray[np.float32]) -> dict[int, int]:
        """Map the row of each image to the first row that has the same vector, if that is an earlier one.

        An image that both of two joined datasets list may have been embedded twice, so its vectors may differ more.
        """
        manifest, equal = self.dataset.manifest, equal_vectors(vectors)
        if manifest.trains_on:
            names = [name.removeprefix(borrowed_name(manifest.trains_on, "")) for name in manifest.images]
            for row, other in find_copies(names).items():
                if row not in equal and nearly_equal(vectors[row], vectors[other]):
                    equal[row] = equal.get(other, other)
        return equal

    def _images(self, layer: int | None) -> NDArray[np.float32]:
        """Return the images' vectors of the output, or of one layer."""
        with self._unchanged():
            parts = [file.images(names, layer) for file, names in self._parts]
        if parts[0].shape[1] != parts[-1].shape[1]:
            raise InputError(f"{self._parts[0][0].path} and {self.file.path}: their vectors are not equally wide.")
        if len(parts) == 1:
            return parts[0]
        if self._must_look_alike and (contrast := self._contrast(*parts)):
            raise InputError(
                f"{self.file.path}: its vectors seem to be of another model than those of {self._parts[0][0].path}, as "
                f"{contrast}. Embed both datasets alike; or, if they are of one model, set its key `same_model: true`."
            )
        return np.concatenate(parts)

    def _contrast(self, fitted: NDArray[np.float32], tested: NDArray[np.float32]) -> str | None:
        return Typical.of(fitted).contrast(tested, by_length=self.traits.geometry != "spherical")

    def _holds_both(self, dataset: Joined) -> bool:
        """Return whether the file names images of both joined datasets, as one that `orch embed` wrote does."""
        return not self.file.image_names().isdisjoint(dataset.manifest.images[: len(dataset.parts[0][1])])

    def _require_compatible(self, spec: PrecomputedSpec, dataset: Joined, fitted_file: EmbeddingFile) -> None:
        """Raise an `InputError` unless the vectors of two joined datasets are of one space and can be told apart."""
        fitted, tested = dataset.fitted.manifest, dataset.tested.manifest
        (theirs, their_curvature), (ours, curvature) = map(spec.describe, (dataset.fitted.name, dataset.name))
        if (theirs.geometry, their_curvature) != (ours.geometry, curvature):
            raise InputError(f"{fitted_file.path} and {self.file.path}: their geometry or curvature differs.")
        if not spec.same_model and len({fitted_file.model_key(), self.file.model_key()} - {None}) > 1:
            raise InputError(
                f"{fitted_file.path} and {self.file.path}: they were embedded with other weights or preprocessing. "
                "Embed both datasets with one model."
            )
        shared = set(fitted.images) & set(tested.images)
        if shared and fitted_file.path == self.file.path and fitted.source != tested.source:
            raise InputError(
                f"{self.file.path}: {dataset.fitted.name!r} and {dataset.name!r} each have an image called "
                f"{min(shared)!r}, so one file cannot serve both. Save one for each, with {{dataset}} in `path`."
            )

    def _current_digests(self) -> str:
        return "+".join(self.cache.file_digest(file.path) for file, _ in self._parts)

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Raise an `InputError` after the block if a file has changed since it was hashed, whatever else went wrong."""
        try:
            yield
        finally:
            if self._current_digests() != self._digests:
                names = " or ".join(str(file.path) for file, _ in self._parts)
                raise InputError(f"{names} changed during the run. Run again.")
