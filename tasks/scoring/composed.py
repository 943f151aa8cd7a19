"""Scoring pairs that are composed from an attribute's vector and an object's, without building the pairs' vectors."""

from torch import Tensor

from tasks.scoring.ranking import as_product
from tasks.scoring.scorer import BlockScores, Scorer, score_dtype


class ComposedScorer(Scorer):
    """The scorer for `score(a, o) = alpha[a, o] base_scores + beta[a, o] (attr_scores[a] + obj_scores[o])`.

    `alpha` and `beta` are `(A, O)`, `base_scores` is `(n,)`, `attr_scores` is `(n, A)` and `obj_scores` is `(n, O)`.
    """

    def __init__(self, alpha: Tensor, beta: Tensor, base_scores: Tensor, attr_scores: Tensor, obj_scores: Tensor):
        largest = alpha.abs().max() * base_scores.abs().max()
        largest = largest + beta.abs().max() * (attr_scores.abs().max() + obj_scores.abs().max())
        dtype = score_dtype(largest)
        self._alpha, self._beta, self._base_scores = alpha.to(dtype), beta.to(dtype), base_scores.to(dtype)
        self._attr_scores, self._obj_scores = attr_scores.to(dtype), obj_scores.to(dtype)

    def blocks(self, mask: Tensor) -> BlockScores:
        if product := as_product(mask):  # broadcasting is much quicker than gathering
            attrs, objs = product[0][:, None], product[1][None, :]
        else:
            attrs, objs = mask.nonzero().T.contiguous()[:, None, :]
        alpha, beta = self._alpha[attrs, objs], self._beta[attrs, objs]

        def scores_of(rows: slice) -> Tensor:
            scores = _select(self._attr_scores[rows], attrs) + _select(self._obj_scores[rows], objs)
            return scores.mul_(beta).addcmul_(self._base_scores[rows, None, None], alpha)

        return scores_of


def _select(scores: Tensor, concepts: Tensor) -> Tensor:
    return scores.index_select(1, concepts.flatten()).view(len(scores), *concepts.shape)
