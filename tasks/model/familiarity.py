"""Telling whether an image is unlike all the training images.

An image's familiarity is its highest cosine with any prototype. A prototype is the mean direction of one training image
and of its nearest neighbours of the same pair. Prototypes cover a varied training set as its images do, and yet a
fitted file holds no single image's vector unless that image is the only one of its pair.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tasks.blocks import row_blocks

_MOST_PROTOTYPES = 2000  # this bounds the size of a fitted file
_IMAGES_PER_PROTOTYPE = 5
_MOST_IMAGES = 4000  # how many training images set the threshold
_LOST_SHARE = 0.05  # of the images of pairs that training lacks, about so many are called unfamiliar


class Familiarity(NamedTuple):
    """The `(m, d)` prototypes of the seen `pairs`, and the `least` familiarity that passes.

    The `(d,)` `centre` is taken off an image's unit vector first. A new fit makes it zero: seen from the training
    images' mean, an unrelated image can lie in the direction of any pair.
    """

    centre: Tensor
    pairs: Tensor
    least: Tensor

    @classmethod
    def fit(cls, vectors: NDArray[np.float32], pairs: NDArray[np.int64]) -> Self | None:
        """Describe `(n, d)` training vectors, or return None if they are all of one pair.

        The threshold comes from comparing training images with the other pairs alone, as if their own were unseen.
        """
        order = np.random.RandomState(0).permutation(len(pairs))
        units, pair_of = normalize(torch.from_numpy(vectors[order]), dim=1), torch.from_numpy(pairs[order])
        sizes = pair_of.unique(return_counts=True)[1].tolist()
        groups = sorted(pair_of.argsort(stable=True).split(sizes), key=len, reverse=True)[:_MOST_PROTOTYPES]
        if len(groups) < 2:
            return None
        prototypes, owners = [], []
        for rows in groups:
            members = units[rows]
            cosines = members[: _MOST_PROTOTYPES // len(groups)] @ members.T
            nearest = cosines.topk(min(_IMAGES_PER_PROTOTYPE, len(rows))).indices.sort().values.unique(dim=0)
            prototypes.append(normalize(members[nearest].sum(dim=1), dim=1))
            owners.append(pair_of[rows[: len(nearest)]])
        cosines = units[:_MOST_IMAGES] @ torch.cat(prototypes).T
        best = cosines.masked_fill_(pair_of[:_MOST_IMAGES, None] == torch.cat(owners), -1).amax(dim=1)
        return cls(torch.zeros(units.shape[1]), torch.cat(prototypes).half(), best.quantile(_LOST_SHARE))

    def is_unfamiliar(self, vectors: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return whether each vector is less familiar than the threshold. Only its last `d` columns are read."""
        prototypes, found = self.pairs.float(), []
        for rows in row_blocks(len(vectors), len(prototypes), prototypes.device):
            units = normalize(torch.tensor(vectors[rows, -len(self.centre) :]), dim=1)
            found.append((normalize(units - self.centre, dim=1) @ prototypes.T).amax(dim=1) < self.least)
        return torch.cat(found).numpy()
