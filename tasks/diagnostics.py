"""Checks that warn when results computed from a set of embeddings would be misleading."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tasks.errors import counted, first_few

# `_ROUNDING` and `_LEAST_SPREAD` are fractions of the vectors' length. With a trained encoder, the spread exceeds 0.3.
_ROUNDING = 1e-5
_LEAST_SPREAD = 0.01
_SPREAD_SAMPLE = 4096


def sameness_warning(vectors: NDArray[np.float32], names: Sequence[str], identities: Sequence[str]) -> str | None:
    """Return a warning if different images share an embedding or all embeddings are nearly equal, else None.

    Args:
        vectors: `(n, d)` the images' embeddings.
        names: The name to show for each image.
        identities: An identifier for each image. Rows with equal identifiers are the same image, so they may share an
            embedding.
    """
    sample = vectors[:: max(len(vectors) // _SPREAD_SAMPLE, 1)].astype(np.float64)
    if len(set(identities)) > 1 and np.linalg.norm(sample - sample.mean(0)) < _LEAST_SPREAD * np.linalg.norm(sample):
        return "all images have nearly the same embedding. Check that they are not blank, and the model's weights."
    # Sorting by the projection on a random direction puts equal vectors side by side, so only neighbours are compared.
    along = vectors @ np.random.default_rng(0).standard_normal(vectors.shape[1:], np.float32)
    order, lengths = np.argsort(along, kind="stable"), np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    duplicates = []
    for place in np.flatnonzero(np.diff(along[order]) <= 4 * _ROUNDING * lengths[order[1:]]):
        first, second = order[place : place + 2]
        apart = np.linalg.norm(vectors[first] - vectors[second])
        if identities[first] != identities[second] and apart <= _ROUNDING * lengths[first]:
            duplicates.append(f"{names[first]} = {names[second]}")
    if not duplicates:
        return None
    about = f"{counted(len(duplicates), 'image')} with the same embedding as a different file"
    return f"{about}. They may be copies, or look blank to the model:{first_few(duplicates, limit=5)}"
