"""Scores of pairs that each have a vector of their own."""

from collections.abc import Callable

import torch
from torch import Tensor

from tasks.blocks import block_limit, blocks_of
from tasks.matrices import multiply
from tasks.scoring.ranking import as_product, pair_numbers
from tasks.scoring.scorer import BlockScores, Scorer, score_dtype

_LEAST_ROWS = 512  # with fewer, the product waits on memory for the keys
_MOST_SCORES = 1 << 27


class ProductScorer(Scorer):
    """`score(pair) = query . key(pair)`, from `(n, d)` queries and a function from pair numbers to keys."""

    def __init__(self, queries: Tensor, keys_of: Callable[[Tensor], Tensor]) -> None:
        self._queries, self._keys_of = queries, keys_of

    def blocks(self, mask: Tensor) -> BlockScores:
        pairs, product = pair_numbers(mask), as_product(mask)
        groups = len(product[0]) if product else 1
        keys = self._keys(pairs, torch.float32)
        dtype = score_dtype(self._queries.norm(dim=1).max() * keys.norm(dim=1).max())
        if dtype != keys.dtype:
            keys = self._keys(pairs, dtype)

        ahead, held = min(_LEAST_ROWS, block_limit(_MOST_SCORES) // len(pairs)), range(0)
        scores = keys.new_empty(0)

        def scores_of(rows: slice) -> Tensor:
            nonlocal held, scores
            if rows.start not in held or rows.stop - 1 not in held:
                size = max(ahead - ahead % (rows.stop - rows.start), rows.stop - rows.start)
                queries = self._queries[rows.start : rows.start + size].to(dtype)
                held = range(rows.start, rows.start + len(queries))
                scores = multiply(queries, keys.T, scores[: len(queries)] if len(scores) >= len(queries) else None)
            return scores[rows.start - held.start : rows.stop - held.start].view(rows.stop - rows.start, groups, -1)

        return scores_of

    def _keys(self, pairs: Tensor, dtype: torch.dtype) -> Tensor:
        keys = self._queries.new_empty((len(pairs), self._queries.shape[1]), dtype=dtype)
        for rows in blocks_of(keys):
            keys[rows] = self._keys_of(pairs[rows])
        return keys
