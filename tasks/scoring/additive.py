"""Scoring pairs from the sum of an attribute's score and an object's score, without a vector for each pair."""

import torch
from torch import Tensor

from tasks.datasets.labels import PairGrid
from tasks.matrices import blocks_of, row_blocks, row_maxima
from tasks.scoring.scorer import (
    BlockScores,
    Ranked,
    Scorer,
    as_product,
    best_columns,
    gather_summary,
    pair_numbers,
    score_dtype,
    softmax_sum_,
)
from tasks.scoring.summary import Summary

_FIRST_WIDTH = 4  # how many attributes, and how many objects, the search for unseen pairs starts with
_MOST_SHARE = 1 / 8  # a shortlisted pair costs several times as much as one in a full scan
_ROUNDING = 1e-5  # a bound is raised by this share of the terms' sizes, to cover the rounding of float32
_MOST_MAXIMA = 20  # up to this many, taking a row's maximum again and again is quicker than `topk`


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
        places, sums = _sums(self._attr_scores, self._obj_scores, mask)
        alpha, beta, base_scores = self._alpha[places], self._beta[places], self._base_scores[:, None, None]
        return lambda rows: sums(rows).mul_(beta).addcmul_(base_scores[rows], alpha)


class AdditiveScorer(Scorer):
    """The scorer for `score(a, o) = attr_scores[a] + obj_scores[o] + cross[a, o]`, where `cross` is optional.

    When every combination of some attributes and objects competes, most pairs need not be scored. An image's best
    unseen pairs are found among its best few attributes and objects, and without `cross` the softmax's sum factorises.
    """

    def __init__(self, attr_scores: Tensor, obj_scores: Tensor, cross: Tensor | None = None) -> None:
        self._has_cross = cross is not None
        cross = attr_scores.new_zeros(attr_scores.shape[1], obj_scores.shape[1]) if cross is None else cross
        dtype = score_dtype(_largest(attr_scores) + _largest(obj_scores) + cross.abs().max())
        self._attr_scores, self._obj_scores, self._cross = attr_scores.to(dtype), obj_scores.to(dtype), cross.to(dtype)

    def blocks(self, mask: Tensor) -> BlockScores:
        places, sums = _sums(self._attr_scores, self._obj_scores, mask)
        cross = self._cross[places]
        return lambda rows: sums(rows).add_(cross)

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        product = as_product(candidates)
        if product is None or (softmax and self._has_cross):
            return super().summarise(true_pairs, seen, candidates, k=k, softmax=softmax)
        softmax_sum = torch.full_like(true_pairs, torch.nan, dtype=torch.float64)
        if softmax:
            softmax_sum = _softmax_sum(self._attr_scores, product[0]) * _softmax_sum(self._obj_scores, product[1])

        attrs, objs = PairGrid(*seen.shape).split(true_pairs[:, None])
        true_scores = self._attr_scores.gather(1, attrs) + self._obj_scores.gather(1, objs) + self._cross[attrs, objs]
        true_scores = true_scores.double().masked_fill(~candidates[attrs, objs], -torch.inf)[:, 0]
        best_seen = _scan(self._attr_scores, self._obj_scores, self._cross, seen & candidates, k)
        return gather_summary(best_seen, self._best_unseen(*product, seen, candidates, k), true_scores, softmax_sum)

    def _best_unseen(self, attrs: Tensor, objs: Tensor, seen: Tensor, candidates: Tensor, k: int) -> Ranked:
        """Return each image's `k` best unseen pairs among all combinations of `attrs` and `objs`.

        The search covers an image's best few attributes and objects. It widens until a bound shows that no other pair
        can win or tie, or until a full scan is cheaper.
        """
        attr_scores, obj_scores, device = self._attr_scores, self._obj_scores, seen.device
        cross = self._cross.masked_fill(seen | ~candidates, -torch.inf)
        # No pair of an attribute scores more than the attribute's bound plus the image's best object score.
        attr_bounds, obj_bounds = attr_scores + cross.amax(dim=1), obj_scores + cross.amax(dim=0)
        best_attr, best_obj = attr_scores.index_select(1, attrs).amax(1), obj_scores.index_select(1, objs).amax(1)
        slack = torch.zeros_like(best_attr)
        if self._has_cross:  # a bound adds up the three terms in another order than a score does
            slack = _ROUNDING * (attr_scores.abs().amax(dim=1) + obj_scores.abs().amax(dim=1) + self._cross.abs().max())
        best, unproven = Ranked.empty(len(attr_scores), k, device), torch.arange(len(attr_scores), device=device)
        width = _FIRST_WIDTH
        while (size := min(width, len(attrs)) * min(width, len(objs))) <= _MOST_SHARE * len(attrs) * len(objs):
            remaining = [unproven[:0]]
            for rows in row_blocks(len(unproven), size + len(attrs) + len(objs), device):
                images = unproven[rows]
                top_attrs, next_attr = _shortlist(attr_bounds.index_select(0, images), attrs, width)
                top_objs, next_obj = _shortlist(obj_bounds.index_select(0, images), objs, width)
                pairs = PairGrid(*seen.shape).number(top_attrs[:, :, None], top_objs[:, None]).flatten(1)
                of_attrs, of_objs = attr_scores[images[:, None], top_attrs], obj_scores[images[:, None], top_objs]
                block = (of_attrs[:, :, None] + of_objs[:, None]).flatten(1).add_(cross.flatten()[pairs])
                scores, columns = best_columns(block[:, None], k)
                best.put(images, scores, pairs.gather(1, columns))
                outside = torch.maximum(next_attr + best_obj[images], best_attr[images] + next_obj)
                remaining.append(images[scores[:, -1] <= outside + slack[images]])
            unproven, width = torch.cat(remaining), width * 3
        best.put(unproven, *_scan(attr_scores[unproven], obj_scores[unproven], cross, candidates, k))
        return best


def _sums(attr_scores: Tensor, obj_scores: Tensor, mask: Tensor) -> tuple[tuple[Tensor, Tensor], BlockScores]:
    """Return `Scorer.blocks` of the plain sums, after an index that lays out an `(A, O)` array as a block's pairs."""
    if product := as_product(mask):  # broadcasting is much quicker than gathering
        # These have a column for each concept, not for each pair, so they are small enough to hold for all images.
        of_attrs, of_objs = attr_scores.index_select(1, product[0]), obj_scores.index_select(1, product[1])
        return (product[0][:, None], product[1]), lambda rows: of_attrs[rows, :, None] + of_objs[rows, None]
    attrs, objs = mask.nonzero().T.contiguous()

    def sums(rows: slice) -> Tensor:
        return attr_scores[rows].index_select(1, attrs).add_(obj_scores[rows].index_select(1, objs))[:, None]

    return (attrs, objs), sums


def _scan(attr_scores: Tensor, obj_scores: Tensor, cross: Tensor, mask: Tensor, k: int) -> Ranked:
    """Return each image's `k` best pairs among those in the `(A, O)` mask, by scoring them all."""
    best, pairs = Ranked.empty(len(attr_scores), k, mask.device), pair_numbers(mask)
    if len(pairs) and len(attr_scores):
        places, sums = _sums(attr_scores, obj_scores, mask)
        cross = cross[places]
        for rows in row_blocks(len(attr_scores), len(pairs), mask.device):
            scores, columns = best_columns(sums(rows).add_(cross), k)
            best.put(rows, scores, pairs[columns])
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


def _shortlist(scores: Tensor, allowed: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return each row's `width` best allowed concepts in numeric order, and the best score that is left out."""
    if width >= len(allowed):
        return allowed.expand(len(scores), -1), scores.new_full((len(scores),), -torch.inf)
    best = allowed[_top_columns(scores.index_select(1, allowed), width + 1)]
    return best[:, :width].sort(dim=1).values, scores.gather(1, best[:, width:])[:, 0]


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
