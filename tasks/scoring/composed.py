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
            # These have a column for each concept, not for each pair, so they are small enough to hold for all images.
            attr_scores, obj_scores = _select(self._attr_scores, attrs), _select(self._obj_scores, objs)

            def sums(rows: slice) -> Tensor:
                return attr_scores[rows] + obj_scores[rows]
        else:
            attrs, objs = mask.nonzero().T.contiguous()[:, None, :]

            def sums(rows: slice) -> Tensor:
                return _select(self._attr_scores[rows], attrs) + _select(self._obj_scores[rows], objs)

        alpha, beta, base_scores = self._alpha[attrs, objs], self._beta[attrs, objs], self._base_scores[:, None, None]
        return lambda rows: sums(rows).mul_(beta).addcmul_(base_scores[rows], alpha)


def _select(scores: Tensor, concepts: Tensor) -> Tensor:
    """Return each image's scores for the `concepts`, in the shape that those have."""
    return scores.index_select(1, concepts.flatten()).view(len(scores), *concepts.shape)
