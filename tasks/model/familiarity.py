"""Telling whether an image is unlike all the training images, without keeping any of them.

An image's familiarity is its highest cosine with the mean direction of a seen pair. Directions are taken from the mean
of the training images' unit vectors, as those all lie in one narrow cone.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tasks.blocks import row_blocks

_MOST_PAIRS = 2000  # the commonest are kept, which bounds the size of a fitted file
_MOST_IMAGES = 4000
_LOST_SHARE = 0.05  # of the images of pairs that training lacks, about so many are called unfamiliar


class Familiarity(NamedTuple):
    """The `(d,)` `centre` of the directions, the `(m, d)` directions of the `pairs`, and the `least` familiarity."""

    centre: Tensor
    pairs: Tensor
    least: Tensor

    @classmethod
    def fit(cls, vectors: NDArray[np.float32], pairs: NDArray[np.int64]) -> Self | None:
        """Describe `(n, d)` training vectors, or return None if they are all of one pair.

        The threshold comes from comparing training images with the other pairs alone, as if their own were unseen.
        """
        _, members, counts = torch.from_numpy(pairs).unique(return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return None
        units = normalize(torch.tensor(vectors), dim=1)
        centre, kept = units.mean(dim=0), counts.argsort(descending=True, stable=True)[:_MOST_PAIRS]
        sums = units.new_zeros(len(counts), units.shape[1]).index_add_(0, members, units - centre)
        means, sample = normalize(sums[kept], dim=1), slice(None, None, max(len(units) // _MOST_IMAGES, 1))
        cosines = normalize(units[sample] - centre, dim=1) @ means.T
        best = cosines.masked_fill(members[sample, None] == kept, -1).amax(dim=1)
        return cls(centre, means.half(), best.quantile(_LOST_SHARE))

    def is_unfamiliar(self, vectors: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return whether each of `(n, d)` vectors is less familiar than the threshold."""
        pairs, found = self.pairs.float(), []
        for rows in row_blocks(len(vectors), len(pairs), pairs.device):
            directions = normalize(normalize(torch.tensor(vectors[rows]), dim=1) - self.centre, dim=1)
            found.append((directions @ pairs.T).amax(dim=1) < self.least)
        return torch.cat(found).numpy()
