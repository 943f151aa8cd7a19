"""Scoring pairs that each have a vector of their own, such as a prompt's, and mixing that into another score."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

import torch
from torch import Tensor

from tasks.matrices import block_limit, blocks_of, multiply
from tasks.scoring.scorer import BlockScores, Scorer, Summariser, as_product, pair_numbers, score_dtype
from tasks.scoring.summary import Summary

_LEAST_ROWS = 1024  # images per matrix product; with fewer, the time goes on reading the keys from memory
_MOST_SCORES = 1 << 27  # the limit on how many scores are computed ahead
_PAIRS_AT_ONCE = 4096


def parts_of(candidates: Tensor) -> Iterator[Tensor]:
    """Split an `(A, O)` mask into masks of a few attributes each, which are to be scored one after another.

    A part's products are still in the processor's cache when they are read, and the keys of all pairs are never held
    at once. A GPU or several threads take the mask whole, as they need large products to stay busy.
    """
    if candidates.device.type != "cpu" or torch.get_num_threads() > 1:
        yield candidates
        return
    parts = ((candidates.sum(dim=1).cumsum(dim=0) - 1) // _PAIRS_AT_ONCE)[:, None]
    yield from (candidates & (parts == part) for part in parts[candidates.any(dim=1)].unique())


class ProductScorer(Scorer):
    """The scorer for `score(pair) = query . key(pair)`, given `(n, d)` queries. `keys_of` maps pair numbers to keys."""

    def __init__(self, queries: Tensor, keys_of: Callable[[Tensor], Tensor]) -> None:
        self._queries, self._keys_of = queries, keys_of
        self._longest, self._queries_in = queries.norm(dim=1).max(), cache(queries.to)

    def blocks(self, mask: Tensor) -> BlockScores:
        pairs, product = pair_numbers(mask), as_product(mask)
        groups = len(product[0]) if product else 1
        keys = self._keys(pairs, torch.float32)
        dtype = score_dtype(self._longest * keys.norm(dim=1).max())
        if dtype != keys.dtype:
            keys = self._keys(pairs, dtype)

        # Score more images than the caller asks for, and serve its next calls from `scores`, whose rows are `held`.
        ahead, held = min(_LEAST_ROWS, block_limit(_MOST_SCORES) // len(pairs)), range(0)
        scores = keys.new_empty(0)

        def scores_of(rows: slice) -> Tensor:
            nonlocal held, scores
            if rows.start not in held or rows.stop - 1 not in held:
                size = max(ahead - ahead % (rows.stop - rows.start), rows.stop - rows.start)
                queries = self._queries_in(dtype)[rows.start : rows.start + size]
                held = range(rows.start, rows.start + len(queries))
                scores = multiply(queries, keys.T, scores[: len(queries)] if len(scores) >= len(queries) else None)
            return scores[rows.start - held.start : rows.stop - held.start].view(rows.stop - rows.start, groups, -1)

        return scores_of

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        summarise = partial(super().summarise, true_pairs, seen, k=k, softmax=softmax)
        return reduce(Summary.joined, map(summarise, parts_of(candidates)))

    def _keys(self, pairs: Tensor, dtype: torch.dtype) -> Tensor:
        keys = self._queries.new_empty((len(pairs), self._queries.shape[1]), dtype=dtype)
        for rows in blocks_of(keys):
            keys[rows] = self._keys_of(pairs[rows])
        return keys


@dataclass(frozen=True)
class MixedScorer(Scorer):
    """The scorer for `weights[0] * first + weights[1] * second`, one block of images at a time."""

    first: Scorer
    second: Scorer
    weights: Sequence[float]

    def blocks(self, mask: Tensor) -> BlockScores:
        first, second = self.first.blocks(mask), self.second.blocks(mask)
        return lambda rows: _mix(first(rows), second(rows), self.weights)

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        return self.summarise_each([self.weights], true_pairs, seen, candidates, k=k, softmax=softmax)[0]

    def summarise_each(
        self,
        weightings: Sequence[Sequence[float]],
        true_pairs: Tensor,
        seen: Tensor,
        candidates: Tensor,
        *,
        k: int,
        softmax: bool = False,
    ) -> list[Summary]:
        """Return a summary for each of several `weights`. `first` and `second` are scored only once."""

        def summarise(part: Tensor) -> list[Summary]:
            first, second = self.first.blocks(part), self.second.blocks(part)
            summarisers = [Summariser(true_pairs, seen, part, k=k, softmax=softmax) for _ in weightings]
            for rows in summarisers[0].row_blocks():
                scores = first(rows), second(rows)
                for summariser, weights in zip(summarisers, weightings, strict=True):
                    summariser.add(rows, _mix(*scores, weights))
            return [summariser.summary() for summariser in summarisers]

        return reduce(lambda *both: list(map(Summary.joined, *both)), map(summarise, parts_of(candidates)))


def _mix(first: Tensor, second: Tensor, weights: Sequence[float]) -> Tensor:
    total = first.to(torch.promote_types(first.dtype, second.dtype)) * weights[0]
    return total.add_(second.reshape(total.shape), alpha=weights[1])


@dataclass(frozen=True)
class FallbackScorer(Scorer):
    """The scorer that takes `main` for the pairs in the `(A, O)` mask `known`, and `other` for the rest.

    Such a pair lies as far above or below the image's best known candidate as it does for `other`, times `weight`.
    So it wins exactly where it wins for `other` alone.
    """

    main: Scorer
    other: Scorer
    known: Tensor
    weight: float

    def blocks(self, mask: Tensor) -> BlockScores:
        main, other, known = self.main.blocks(mask), self.other.blocks(mask), self.known.flatten()[pair_numbers(mask)]

        def best_known(scores: Tensor) -> Tensor:
            return scores.masked_fill(~known, -torch.inf).amax(dim=1, keepdim=True)

        def scores_of(rows: slice) -> Tensor:
            first, second = main(rows).flatten(1), other(rows).flatten(1)
            return torch.where(known, first, best_known(first) + self.weight * (second - best_known(second)))[:, None]

        return scores_of
