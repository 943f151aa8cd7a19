"""The best few of a block of scores, and sets of pairs."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from tasks.scoring.summary import NO_PAIR


class Ranked(NamedTuple):
    """`(n, k)` scores, best first, and the pair or column that each belongs to."""

    scores: Tensor
    places: Tensor

    @classmethod
    def empty(cls, count: int, k: int, device: torch.device) -> Self:
        """A ranking with no candidates yet."""
        scores = torch.full((count, k), -torch.inf, dtype=torch.float64, device=device)
        return cls(scores, torch.full((count, k), NO_PAIR, device=device))

    def put(self, rows: slice | Tensor, scores: Tensor, pairs: Tensor) -> None:
        """Fill in `rows`. A score of minus infinity stands for no candidate."""
        self.scores[rows] = scores.double()
        self.places[rows] = pairs.masked_fill(scores == -torch.inf, NO_PAIR)


def best_columns(block: Tensor, k: int) -> Ranked:
    """The `k` best of `(n, groups, width)` scores, as flat column numbers; the first of equals wins.

    A maximum is several times quicker than its position, so positions are sought only in the winning group.
    """
    count, _, width = block.shape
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
    """The attributes and objects whose every combination makes up the `(A, O)` mask, if there are such."""
    attrs, objs = mask.any(dim=1).nonzero()[:, 0], mask.any(dim=0).nonzero()[:, 0]
    return (attrs, objs) if len(attrs) * len(objs) == int(mask.sum()) else None


def pair_numbers(mask: Tensor) -> Tensor:
    """The pairs of an `(A, O)` mask, in order."""
    return mask.flatten().nonzero()[:, 0]
