"""Finding what would make the results of a set of embeddings misleading: equal vectors, and too little spread."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tasks.errors import counted, first_few

# `_ROUNDING` and `_LEAST_SPREAD` are fractions of the vectors' length. With a trained encoder, the spread exceeds 0.3.
_ROUNDING = 1e-5
_LEAST_SPREAD = 0.01
_SPREAD_SAMPLE = 4096
_DIRECTIONS, _MOST_NEIGHBOURS = 8, 32


def equal_vectors(vectors: NDArray[np.float32]) -> dict[int, int]:
    """Find the rows of `(n, d)` vectors that are equal up to rounding, and map each to the first row of its kind."""
    # Sorting by the projection on a random direction puts equal vectors close together, so only neighbours are
    # compared. Further projections rule out nearly all the unequal ones cheaply.
    along = vectors @ np.random.default_rng(0).standard_normal((vectors.shape[1], _DIRECTIONS), np.float32)
    order = np.argsort(along[:, 0], kind="stable")
    along, tolerances = along[order], _ROUNDING * np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[order]
    kinds = np.arange(len(vectors))  # for each place in the order, an earlier place with an equal vector, or itself
    for step in range(1, _MOST_NEIGHBOURS + 1):
        is_close = np.abs(along[step:] - along[:-step]).max(axis=1) <= 6 * tolerances[step:]
        for place in np.flatnonzero(is_close & (kinds == np.arange(len(kinds)))[step:]) + step:
            if np.linalg.norm(vectors[order[place]] - vectors[order[place - step]]) <= tolerances[place]:
                kinds[place] = place - step
    members: dict[int, list[int]] = {}
    for place in np.flatnonzero(kinds != np.arange(len(kinds))):
        kind = kinds[place] = kinds[kinds[place]]
        members.setdefault(kind, [int(order[kind])]).append(int(order[place]))
    return dict(sorted((row, rows[0]) for rows in map(sorted, members.values()) for row in rows[1:]))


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
    equal = equal_vectors(vectors).items()
    duplicates = [f"{names[first]} = {names[row]}" for row, first in equal if identities[first] != identities[row]]
    if not duplicates:
        return None
    about = f"{counted(len(duplicates), 'image')} with the same embedding as a different file"
    return f"{about}. They may be copies, or look blank to the model:{first_few(duplicates, limit=5)}"
