"""Finding the best few scores in a block, and working with masks of pairs."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from tasks.matrices import row_maxima
from tasks.scoring.summary import NO_PAIR


class Ranked(NamedTuple):
    """Each image's `(n, k)` best `scores`, best first, and in `places` the pair or column number of each score."""

    scores: Tensor
    places: Tensor

    @classmethod
    def empty(cls, count: int, k: int, device: torch.device) -> Self:
        """Return a ranking of `count` images that has no candidates yet."""
        scores = torch.full((count, k), -torch.inf, dtype=torch.float64, device=device)
        return cls(scores, torch.full((count, k), NO_PAIR, device=device))

    def put(self, rows: slice | Tensor, scores: Tensor, pairs: Tensor) -> None:
        """Store the scores and pairs of the images in `rows`. A score of minus infinity stands for no candidate."""
        self.scores[rows] = scores.double()
        self.places[rows] = pairs.masked_fill(scores == -torch.inf, NO_PAIR)


def best_columns(block: Tensor, k: int) -> Ranked:
    """Return each image's `k` best of `(n, groups, width)` scores, with their flattened column numbers.

    The lower column wins a tie. torch finds a maximum several times faster than its position, so positions are searched
    for only in the winning group.
    """
    count, _, width = block.shape
    if k == 1 and block.device.type == "cpu" and torch.get_num_threads() == 1:  # NumPy uses only one thread
        return Ranked(*row_maxima(block.flatten(1)))
    images = torch.arange(count, device=block.device)
    peaks = block.amax(dim=2)
    scores: list[Tensor] = []
    columns: list[Tensor] = []
    for _ in range(k):
        group = peaks.argmax(dim=1)
        members = block[images, group]
        for taken in columns:
            same = taken // width == group
            members[images[same], taken[same] % width] = -torch.inf
        score, member = members.max(dim=1)
        scores.append(score)
        columns.append(group * width + member)
        if len(columns) < k:
            members[images, member] = -torch.inf
            peaks[images, group] = members.amax(dim=1)
    return Ranked(torch.stack(scores, dim=1), torch.stack(columns, dim=1))


def as_product(mask: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the attributes and objects whose Cartesian product is the `(A, O)` mask, or None if it is no product."""
    attrs, objs = mask.any(dim=1).nonzero()[:, 0], mask.any(dim=0).nonzero()[:, 0]
    return (attrs, objs) if len(attrs) * len(objs) == int(mask.sum()) else None


def pair_numbers(mask: Tensor) -> Tensor:
    """Return the numbers of the pairs in an `(A, O)` mask, in ascending order."""
    return mask.flatten().nonzero()[:, 0]
