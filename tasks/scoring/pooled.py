"""Scoring by pooling an image's patches separately for each query, as Talk2DINO does for zero-shot scores."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tasks.matrices import row_blocks, true_float32
from tasks.scoring.scorer import BlockScores, Scorer, pair_numbers


def pooled_scores(patches: Tensor, queries: Tensor) -> Tensor:
    """Return the `(n, Q)` scores `cos(sum_m alpha_m p_m, q)`, where `alpha = softmax_m(cos(p_m, q))`.

    The `patches` `p` are `(n, M, d)`, and the `queries` `q` are `(Q, d)` unit vectors. No pooled vector is built: its
    product with `q` follows from the cosines, and its length from the patches' Gram matrix. A cosine ignores scale, so
    the softmax needs no denominator.
    """
    count, size, device = len(patches), patches.shape[1], patches.device
    scores = patches.new_empty(count, len(queries))
    with true_float32():
        for images in row_blocks(count, size * max(len(queries), patches.shape[2]), device):
            block = patches[images]
            directions, lengths, gram = normalize(block, dim=2), block.norm(dim=2)[:, None], block @ block.mT
            for columns in row_blocks(len(queries), len(block) * size, device):
                cosines = directions @ queries[columns].T
                weights = cosines.exp()
                along = (lengths @ cosines.mul_(weights))[:, 0]
                squares = (gram @ weights).mul_(weights).sum(dim=1)
                scores[images, columns] = along / squares.clamp_min_(torch.finfo(squares.dtype).tiny).sqrt_()
    return scores


class PooledScorer(Scorer):
    """The scorer that applies `pooled_scores` to patches. `queries_of` maps pair numbers to unit queries."""

    def __init__(self, patches: Tensor, queries_of: Callable[[Tensor], Tensor]) -> None:
        self._patches, self._queries_of = patches, queries_of

    def blocks(self, mask: Tensor) -> BlockScores:
        queries = self._queries_of(pair_numbers(mask))
        return lambda rows: pooled_scores(self._patches[rows], queries)[:, None]
