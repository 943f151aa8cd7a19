"""Scoring pairs as the sum of an attribute's score and an object's score."""

import torch
from torch import Tensor

from tasks.datasets.labels import PairGrid
from tasks.matrices import blocks_of, marked_maxima, row_blocks, row_maxima
from tasks.scoring.scorer import (
    BlockScores,
    Ranked,
    Scorer,
    as_product,
    best_columns,
    gather_summary,
    score_dtype,
    softmax_sum_,
)
from tasks.scoring.summary import Summary

_FIRST_WIDTH = 4  # how many attributes, and how many objects, the search for unseen pairs starts with

_MOST_MAXIMA = 20  # up to this many, taking a row's maximum again and again is quicker than `topk`


class AdditiveScorer(Scorer):
    """The scorer for `score(a, o) = attr_scores[a] + obj_scores[o]`, given `(n, A)` and `(n, O)` scores.

    When every combination of some attributes and objects competes, most pairs need not be scored: the softmax's sum
    factorises, and an image's best unseen pairs are found among its best few attributes and objects.
    """

    def __init__(self, attr_scores: Tensor, obj_scores: Tensor) -> None:
        dtype = score_dtype(_largest(attr_scores) + _largest(obj_scores))
        self._attr_scores, self._obj_scores = attr_scores.to(dtype), obj_scores.to(dtype)

    def blocks(self, mask: Tensor) -> BlockScores:
        attrs, objs = mask.nonzero().T.contiguous()

        def scores_of(rows: slice) -> Tensor:
            scores = self._attr_scores[rows].index_select(1, attrs)
            return scores.add_(self._obj_scores[rows].index_select(1, objs))[:, None]

        return scores_of

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        product = as_product(candidates)
        if product is None:
            return super().summarise(true_pairs, seen, candidates, k=k, softmax=softmax)
        attrs, objs = product
        softmax_sum = torch.full_like(true_pairs, torch.nan, dtype=torch.float64)
        if softmax:
            softmax_sum = _softmax_sum(self._attr_scores, attrs) * _softmax_sum(self._obj_scores, objs)

        true_attrs, true_objs = PairGrid(*seen.shape).split(true_pairs)
        true_scores = self._attr_scores.gather(1, true_attrs[:, None]) + self._obj_scores.gather(1, true_objs[:, None])
        true_scores = true_scores[:, 0].double().masked_fill(~candidates[true_attrs, true_objs], -torch.inf)
        best_seen = self._best_listed(seen & candidates, k)
        return gather_summary(best_seen, self._best_unseen(attrs, objs, seen, k), true_scores, softmax_sum)

    def _best_listed(self, mask: Tensor, k: int) -> Ranked:
        """Return each image's `k` best pairs among those in the `(A, O)` mask.

        This finds the score of each attribute's best pair, and then searches only the `k` best attributes.
        """
        best, grid = Ranked.empty(len(self._attr_scores), k, mask.device), PairGrid(*mask.shape)
        if not len(attrs := mask.any(dim=1).nonzero()[:, 0]):
            return best
        peaks = marked_maxima(self._obj_scores.T.contiguous(), mask[attrs]).T + self._attr_scores.index_select(1, attrs)
        for rows in row_blocks(len(peaks), k * grid.objs, mask.device):
            top = attrs[best_columns(peaks[rows, None].contiguous(), min(k, len(attrs))).places.sort(dim=1).values]
            block = self._attr_scores[rows].gather(1, top)[:, :, None] + self._obj_scores[rows, None]
            scores, columns = best_columns(block.masked_fill_(~mask[top], -torch.inf), k)
            best.put(rows, scores, grid.number(top.gather(1, grid.attr_of(columns)), grid.obj_of(columns)))
        return best

    def _best_unseen(self, attrs: Tensor, objs: Tensor, seen: Tensor, k: int) -> Ranked:
        """Return each image's `k` best unseen pairs among all combinations of `attrs` and `objs`.

        The search covers an image's best few attributes and objects, and widens until no other pair can win or tie.
        """
        best = Ranked.empty(len(self._attr_scores), k, seen.device)
        unproven, width = torch.arange(len(self._attr_scores), device=seen.device), _FIRST_WIDTH
        while len(unproven):
            remaining = []
            for rows in row_blocks(len(unproven), min(width, len(attrs)) * min(width, len(objs)), seen.device):
                images = unproven[rows]
                top_attrs, attr_scores, next_attr = shortlist(self._attr_scores[images], attrs, width)
                top_objs, obj_scores, next_obj = shortlist(self._obj_scores[images], objs, width)
                pairs = PairGrid(*seen.shape).number(top_attrs[:, :, None], top_objs[:, None, :]).flatten(1)
                block = (attr_scores[:, :, None] + obj_scores[:, None, :]).flatten(1)
                scores, columns = best_columns(block.masked_fill_(seen.flatten()[pairs], -torch.inf)[:, None], k)
                best.put(images, scores, pairs.gather(1, columns))
                outside = torch.maximum(next_attr + obj_scores.amax(dim=1), attr_scores.amax(dim=1) + next_obj)
                remaining.append(images[(scores[:, -1] <= outside) & (outside > -torch.inf)])
            unproven, width = torch.cat(remaining), width * 3
        return best


def _softmax_sum(scores: Tensor, concepts: Tensor) -> Tensor:
    """Return each row's `Summary.softmax_sum` over some concepts."""
    blocks = (scores[rows].index_select(1, concepts).double() for rows in blocks_of(scores))
    return torch.cat([softmax_sum_(block) for block in blocks])


def _largest(scores: Tensor) -> Tensor:
    """Return the largest magnitude among scores, apart from minus infinity, which marks what is never predicted."""
    lowest, highest = scores.amin(), scores.amax()
    if lowest == -torch.inf:
        lowest, highest = scores.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0).aminmax()
    return torch.maximum(-lowest, highest)


def shortlist(scores: Tensor, allowed: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's `width` best allowed concepts in numeric order, their scores, and the best score left out."""
    if width >= len(allowed):
        return allowed.expand(len(scores), -1), scores[:, allowed], scores.new_full((len(scores),), -torch.inf)
    best = allowed[_top_columns(scores.index_select(1, allowed), width + 1)]
    concepts = best[:, :width].sort(dim=1).values
    return concepts, scores.gather(1, concepts), scores.gather(1, best[:, width:])[:, 0]


def _top_columns(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` highest scores, best first. This may overwrite `scores`."""
    if count > _MOST_MAXIMA:
        return scores.topk(count, dim=1).indices
    scores.clamp_min_(torch.finfo(scores.dtype).min)  # minus infinity now marks only the columns that are taken
    columns = []
    for _ in range(count):
        columns.append(row_maxima(scores)[1])
        scores.scatter_(1, columns[-1], -torch.inf)
    return torch.cat(columns, dim=1)
