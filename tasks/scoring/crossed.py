"""Scoring pairs that are composed from an attribute and an object, with a cross term for each pair."""

from copy import copy

import torch
from torch import Tensor
from torch.nn.functional import pad

from tasks.datasets.labels import PairGrid
from tasks.matrices import row_blocks
from tasks.scoring.additive import shortlist
from tasks.scoring.scorer import (
    BlockScores,
    Ranked,
    Scorer,
    as_product,
    best_columns,
    gather_summary,
    pair_numbers,
    score_dtype,
)
from tasks.scoring.summary import Summary

LEAST_PAIRS = 4096  # with fewer candidates, scoring them all is as quick as ruling some out
_FIRST_WIDTH, _GROWTH, _GROUPS = 6, 3, 64
_MOST_SHARE = 1 / 8  # a shortlisted pair costs several times as much as one in a full scan
_ROUNDING = 1e-5  # a bound is raised by this share of the terms' sizes, to cover the rounding of float32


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


class CrossedScorer(ComposedScorer):
    """The scorer for `score(a, o) = attr_scores[a] + obj_scores[o] + cross[a, o]`.

    If no softmax is needed, an image's best unseen pairs are sought among its best few attributes and objects. The
    search widens until a bound shows that no other pair can win or tie, or until a full scan is cheaper.
    """

    def __init__(self, cross: Tensor, attr_scores: Tensor, obj_scores: Tensor) -> None:
        super().__init__(cross, torch.ones_like(cross), attr_scores.new_ones(len(attr_scores)), attr_scores, obj_scores)

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        product = None if softmax else as_product(candidates)
        if product is None or len(product[0]) * len(product[1]) < LEAST_PAIRS or not (seen & candidates).any():
            return super().summarise(true_pairs, seen, candidates, k=k, softmax=softmax)
        attrs, objs = PairGrid(*seen.shape).split(true_pairs[:, None])
        true_scores = self._attr_scores.gather(1, attrs) + self._obj_scores.gather(1, objs) + self._alpha[attrs, objs]
        true_scores = true_scores.double().masked_fill(~candidates[attrs, objs], -torch.inf)[:, 0]
        best = self._best_listed(seen & candidates, k), self._best_unseen(*product, seen, candidates, k)
        return gather_summary(*best, true_scores, torch.full_like(true_scores, torch.nan))

    def _best_listed(self, mask: Tensor, k: int) -> Ranked:
        """Return each image's `k` best pairs among those in the `(A, O)` mask, by scoring them all."""
        best, pairs = Ranked.empty(len(self._attr_scores), k, mask.device), pair_numbers(mask)
        # Padding with pairs that can never win gives equal groups, in which the best is several times quicker to find.
        extra = -len(pairs) % _GROUPS
        cross, pairs = pad(self._alpha.flatten()[pairs], (0, extra), value=-torch.inf), pad(pairs, (0, extra))
        attrs, objs = PairGrid(*mask.shape).split(pairs)
        for rows in row_blocks(len(self._attr_scores), len(pairs), mask.device):
            block = self._attr_scores[rows].index_select(1, attrs).add_(self._obj_scores[rows].index_select(1, objs))
            scores, columns = best_columns(block.add_(cross).view(len(block), _GROUPS, -1), k)
            best.put(rows, scores, pairs[columns])
        return best

    def _best_unseen(self, attrs: Tensor, objs: Tensor, seen: Tensor, candidates: Tensor, k: int) -> Ranked:
        """Return each image's `k` best unseen pairs among all combinations of `attrs` and `objs`."""
        attr_scores, obj_scores, device = self._attr_scores, self._obj_scores, seen.device
        cross = self._alpha.masked_fill(seen | ~candidates, -torch.inf)
        # No pair of an attribute scores more than the attribute's hope plus the image's best object score.
        attr_hopes, obj_hopes = attr_scores + cross.amax(dim=1), obj_scores + cross.amax(dim=0)
        best_attr, best_obj = attr_scores[:, attrs].amax(dim=1), obj_scores[:, objs].amax(dim=1)
        slack = _ROUNDING * (attr_scores.abs().amax(dim=1) + obj_scores.abs().amax(dim=1) + self._alpha.abs().max())
        best, unproven = Ranked.empty(len(attr_scores), k, device), torch.arange(len(attr_scores), device=device)
        width = _FIRST_WIDTH
        while (size := min(width, len(attrs)) * min(width, len(objs))) <= _MOST_SHARE * len(attrs) * len(objs):
            remaining = [unproven[:0]]
            for rows in row_blocks(len(unproven), size + len(attrs) + len(objs), device):
                images = unproven[rows]
                top_attrs, _, next_attr = shortlist(attr_hopes[images], attrs, width)
                top_objs, _, next_obj = shortlist(obj_hopes[images], objs, width)
                pairs = PairGrid(*seen.shape).number(top_attrs[:, :, None], top_objs[:, None]).flatten(1)
                sums = (
                    attr_scores[images[:, None], top_attrs][:, :, None] + obj_scores[images[:, None], top_objs][:, None]
                )
                scores, columns = best_columns(sums.flatten(1).add_(cross.flatten()[pairs])[:, None], k)
                best.put(images, scores, pairs.gather(1, columns))
                outside = torch.maximum(next_attr + best_obj[images], best_attr[images] + next_obj)
                remaining.append(images[scores[:, -1] <= outside + slack[images]])
            unproven, width = torch.cat(remaining), width * _GROWTH
        if len(unproven):
            rest = copy(self)
            rest._attr_scores, rest._obj_scores = attr_scores[unproven], obj_scores[unproven]
            found = ComposedScorer.summarise(rest, torch.zeros_like(unproven), seen, candidates, k=k, softmax=False)
            best.put(
                unproven, *(torch.tensor(part, device=device) for part in (found.unseen_scores, found.unseen_pairs))
            )
        return best
