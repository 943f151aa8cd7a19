"""The `Scorer` interface, with a default summary that scores every candidate pair one block of images at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tasks.datasets.labels import PairGrid
from tasks.errors import NumericalError
from tasks.matrices import row_blocks, row_maxima
from tasks.scoring.summary import NO_PAIR, SOFTMAX_TEMPERATURE, Guesses, Summary

BlockScores = Callable[[slice], Tensor]

_LARGEST_FLOAT32_TERM = 256.0
_LEAST_EXPONENT = -100.0  # in base 2; anything lower adds nothing to a sum, and is slow to exponentiate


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
        score, member = (part[:, 0] for part in row_maxima(members))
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


def score_dtype(largest_term: Tensor) -> torch.dtype:
    """Return float32, or float64 if the terms of a score are so large that float32 would lose their difference.

    Only widely spread hyperbolic points need float64.

    Raises:
        NumericalError: If the terms are not finite.
    """
    if not largest_term.isfinite():
        raise NumericalError("the scores are not finite; check the embeddings' scale and the curvature")
    return torch.float32 if largest_term <= _LARGEST_FLOAT32_TERM else torch.float64


class Scorer(ABC):
    """The score of every pair for each image of a split."""

    @abstractmethod
    def blocks(self, mask: Tensor) -> BlockScores:
        """Return a function that gives the scores of a slice of the images for the pairs in the `(A, O)` mask.

        The function's result is `(images, groups, width)`. Any grouping is allowed, provided that flattening the last
        two axes puts the pairs in ascending order. The caller asks for each image once, in order, and may overwrite the
        result.
        """

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        """Reduce each image's scores to a `Summary`.

        Args:
            true_pairs: `(n,)` each image's true pair.
            seen: `(A, O)` whether a pair has a training image.
            candidates: `(A, O)` whether a pair competes.
            k: How many seen and how many unseen candidates to keep.
            softmax: Whether `softmax_sum` is needed. If not, it may be NaN.
        """
        summariser, scores_of = Summariser(true_pairs, seen, candidates, k=k, softmax=softmax), self.blocks(candidates)
        for rows in summariser.row_blocks():
            summariser.add(rows, scores_of(rows))
        return summariser.summary()


class DirectScorer(Scorer):
    """The scorer that asks `scores_of` for the `(images, pairs)` scores of some pair numbers and a slice of images."""

    def __init__(self, scores_of: Callable[[Tensor, slice], Tensor]) -> None:
        self._scores_of = scores_of

    def blocks(self, mask: Tensor) -> BlockScores:
        pairs = pair_numbers(mask)
        return lambda rows: self._scores_of(pairs, rows)[:, None]


class Summariser:
    """Builds a `Summary` from the scores of one block of images after another. See `Scorer.summarise`."""

    def __init__(self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int, softmax: bool) -> None:
        count, device = len(true_pairs), true_pairs.device
        self._true_pairs, self._pairs, self._k, self._softmax = true_pairs, pair_numbers(candidates), k, softmax
        self._seen_columns = seen.flatten()[self._pairs].nonzero()[:, 0]
        self._seen_pairs = self._pairs[self._seen_columns]
        self._true_columns = torch.searchsorted(self._pairs, true_pairs[:, None]).clamp_max(len(self._pairs) - 1)
        self._best_seen, self._best_unseen = Ranked.empty(count, k, device), Ranked.empty(count, k, device)
        self._true_scores, self._others_sum = torch.full((2, count, 1), torch.nan, dtype=torch.float64, device=device)

    def row_blocks(self) -> Iterator[slice]:
        """Yield the slices of the images whose scores `add` needs."""
        return row_blocks(len(self._true_pairs), len(self._pairs), self._pairs.device)

    def add(self, rows: slice, block: Tensor) -> None:
        """Take in the scores of some images, in the form of `Scorer.blocks`. This overwrites `block`."""
        flat, seen, unseen = block.view(block.shape[0], -1), self._best_seen, self._best_unseen
        self._true_scores[rows] = flat.gather(1, self._true_columns[rows])
        seen_block = flat.index_select(1, self._seen_columns)
        flat.index_fill_(1, self._seen_columns, -torch.inf)
        for best, of_kind, pairs in ((seen, seen_block[:, None], self._seen_pairs), (unseen, block, self._pairs)):
            if len(pairs):
                scores, columns = best_columns(of_kind, self._k)
                best.put(rows, scores, pairs[columns])
                # The best pair of each kind joins the softmax later, in float64. In float32 it would swamp the others.
                of_kind.view(len(flat), -1).scatter_(1, columns[:, :1], -torch.inf)
        if self._softmax:
            peak = torch.maximum(seen.scores[rows, :1], unseen.scores[rows, :1]).nan_to_num_(neginf=0)
            self._others_sum[rows] = _exponentials_(flat, peak) + _exponentials_(seen_block, peak)

    def summary(self) -> Summary:
        """Return the summary, once every image has been added."""
        is_absent = self._pairs[self._true_columns[:, 0]] != self._true_pairs
        seen, unseen, true_scores = self._best_seen, self._best_unseen, self._true_scores[:, 0]
        total = softmax_sum_(torch.hstack([seen.scores[:, :1], unseen.scores[:, :1]])) + self._others_sum[:, 0]
        return gather_summary(seen, unseen, true_scores.masked_fill(is_absent, -torch.inf), total)


def gather_summary(seen: Ranked, unseen: Ranked, true_scores: Tensor, softmax_sum: Tensor) -> Summary:
    """Copy the parts of a summary from the device, and return them as a `Summary` of NumPy arrays."""
    parts = (seen.places, seen.scores, unseen.places, unseen.scores, true_scores, softmax_sum)
    return Summary(*(part.cpu().numpy() for part in parts))


def guess_objects(scores: Tensor, true_pairs: Tensor) -> Guesses:
    """Return each image's best object and its lead over the true object, given `(n, O)` object scores."""
    best, objects = scores.max(dim=1)
    objects = objects.masked_fill(best == -torch.inf, NO_PAIR)
    true = scores.gather(1, PairGrid(1, scores.shape[1]).obj_of(true_pairs[:, None]))[:, 0]
    return Guesses(objects.cpu().numpy(), (best - true).double().cpu().numpy())


def softmax_sum_(scores: Tensor) -> Tensor:
    """Return each row's `Summary.softmax_sum` over `(n, m)` scores, and overwrite them."""
    return _exponentials_(scores, scores.amax(dim=1, keepdim=True).nan_to_num_(neginf=0))[:, 0]


def _exponentials_(scores: Tensor, peak: Tensor) -> Tensor:
    """Return the `(n, 1)` sums of `exp((score - peak) / SOFTMAX_TEMPERATURE)`, and overwrite the `(n, m)` scores."""
    scores.sub_(peak.to(scores.dtype)).mul_(math.log2(math.e) / SOFTMAX_TEMPERATURE)
    return scores.clamp_min_(_LEAST_EXPONENT).exp2_().sum(dim=1, keepdim=True)
