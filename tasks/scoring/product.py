"""Scores of pairs that each have a vector of their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.scoring.ranking import as_product, pair_numbers
from tasks.scoring.scorer import BlockScores, Scorer, score_dtype


class ProductScorer(Scorer):
    """`score(pair) = query . key(pair)`, from `(n, d)` queries and a function from pair numbers to keys."""

    least_rows = 256  # with fewer, the product waits on memory for the keys

    def __init__(self, queries: Tensor, keys_of: Callable[[Tensor], Tensor]) -> None:
        self._queries, self._keys_of = queries, keys_of

    def blocks(self, mask: Tensor) -> BlockScores:
        pairs, product = pair_numbers(mask), as_product(mask)
        groups = len(product[0]) if product else 1
        keys = self._keys(pairs, torch.float32)
        dtype = score_dtype(self._queries.norm(dim=1).max() * keys.norm(dim=1).max())
        if dtype != keys.dtype:
            keys = self._keys(pairs, dtype)

        def scores_of(rows: slice) -> Tensor:
            with without_tf32():
                scores = self._queries[rows].to(dtype) @ keys.T
            return scores.view(len(scores), groups, -1)

        return scores_of

    def _keys(self, pairs: Tensor, dtype: torch.dtype) -> Tensor:
        keys = self._queries.new_empty((len(pairs), self._queries.shape[1]), dtype=dtype)
        for rows in blocks_of(keys):
            keys[rows] = self._keys_of(pairs[rows])
        return keys


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 products on a GPU keep all their digits."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
