"""Detecting, under `--force`, that a model no longer gives the vectors that are cached for it.

This happens after a change that the model's cache key does not cover, such as a library upgrade. Old and new vectors
must then never be mixed in one result, even if the run is interrupted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.embeddings import EmbeddingStore
from tasks.encoders.interface import Mode

# How far rounding may move a vector between two runs, as a share of its length.
_FULL_PRECISION, _HALF_PRECISION = 1e-4, 3e-3


class OutdatedError(Exception):
    """The loaded model's vectors or curvature differ from those in the cache."""


@dataclass(frozen=True)
class Cached:
    """The cached `vectors`, by key, of inputs that are being embedded again.

    `tolerance` is how far a new vector may be from its cached vector, as a fraction of the cached vector's length.
    """

    vectors: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    tolerance: float = _FULL_PRECISION

    @classmethod
    def of(cls, store: EmbeddingStore, keys: Sequence[str], mode: Mode | None = None) -> Self:
        """Read the vectors that `store` has for `keys`, and choose the tolerance for the precision of `mode`."""
        present = list(store.present(keys))
        tolerance = _HALF_PRECISION if mode and mode.precision != "float32" else _FULL_PRECISION
        return cls(dict(zip(present, store.read(present), strict=True)), tolerance)

    def compare(self, keys: Sequence[str], vectors: NDArray[np.float32]) -> None:
        """Raise an `OutdatedError` if any new vector differs from its cached one by more than rounding."""
        for key, new in zip(keys, vectors, strict=False):
            old = self.vectors.get(key, new)
            if old.shape != new.shape or np.linalg.norm(old - new) > self.tolerance * np.linalg.norm(old):
                raise OutdatedError
