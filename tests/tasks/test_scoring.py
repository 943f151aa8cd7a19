"""The three scorers against the whole matrix, on scores so coarse that ties abound."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tasks import matrices
from tasks.metrics.bootstrap import once
from tasks.metrics.czsl import CzslMetrics
from tasks.scoring import additive, product
from tasks.scoring.additive import AdditiveScorer, ComposedScorer
from tasks.scoring.product import ProductScorer
from tasks.scoring.scorer import Scorer
from tests.support.dense import dense_metrics

IMAGES = 40


def scorer_and_matrix(kind, random, attrs, objs, levels):
    def draw(*shape):
        return torch.tensor(random.integers(-levels, levels + 1, shape) / 16)

    of_attr, of_obj = draw(IMAGES, attrs), draw(IMAGES, objs)
    sums = of_attr[:, :, None] + of_obj[:, None]
    if kind == "additive":
        return AdditiveScorer(of_attr, of_obj), sums.flatten(1).numpy()
    if kind == "composed":
        alpha, beta, base = draw(attrs, objs), draw(attrs, objs), draw(IMAGES)
        matrix = alpha * base[:, None, None] + beta * sums
        return ComposedScorer(alpha, beta, base, of_attr, of_obj), matrix.flatten(1).numpy()
    queries, keys = draw(IMAGES, 3), draw(attrs * objs, 3)
    return ProductScorer(queries, lambda pairs: keys[pairs]), (queries @ keys.T).numpy()


@pytest.mark.parametrize("kind", ["additive", "composed", "product"])
@given(
    seed=st.integers(0, 10**6),
    attrs=st.integers(1, 20),
    objs=st.integers(1, 20),
    levels=st.sampled_from([0, 1, 3, 30]),
    seen_share=st.sampled_from([0.05, 0.5, 0.95, 1]),
    world=st.sampled_from(["open", "product", "listed"]),
    k=st.integers(1, 3),
)
def test_a_summary_is_that_of_the_whole_matrix(kind, seed, attrs, objs, levels, seen_share, world, k):
    random = np.random.default_rng(seed)
    scorer, matrix = scorer_and_matrix(kind, random, attrs, objs, levels)
    seen, true = random.random((attrs, objs)) < seen_share, random.integers(0, attrs * objs, IMAGES)
    draws = {"open": [(1, 1)], "product": [(attrs, 1), (1, objs)], "listed": [(attrs, objs)]}[world]
    candidates = np.ones((attrs, objs), dtype=bool)
    for shape in draws:
        candidates &= (random.random(shape) < 0.7) | (np.arange(np.prod(shape)).reshape(shape) == 0)
    matrix = np.where(candidates.ravel(), matrix, -np.inf)

    with mock.patch.dict(matrices._ELEMENTS, cpu=900), mock.patch.object(product, "_PAIRS_AT_ONCE", 1 + seed % 99):
        summary = scorer.summarise(*map(torch.tensor, (true, seen, candidates)), k=k)

    for mask, pairs, scores in (
        (seen, summary.seen_pairs, summary.seen_scores),
        (~seen, summary.unseen_pairs, summary.unseen_scores),
    ):
        padded = np.pad(np.where(mask.ravel(), matrix, -np.inf), ((0, 0), (0, k)), constant_values=-np.inf)
        order = np.argsort(-padded, axis=1, kind="stable")[:, :k]
        np.testing.assert_array_equal(scores, np.take_along_axis(padded, order, axis=1))
        np.testing.assert_array_equal(pairs, np.where(scores > -np.inf, order, -1))
    np.testing.assert_array_equal(summary.true_scores, matrix[np.arange(IMAGES), true])
    below_best = matrix - matrix.max(axis=1, keepdims=True)
    np.testing.assert_allclose(summary.softmax_sum, np.exp(below_best / 0.07).sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize("kind", ["additive", "composed", "product"])
@given(seed=st.integers(0, 10**6), levels=st.sampled_from([30, 100, 10_000]))
def test_a_saturated_softmax_has_the_precision_of_float64(kind, seed, levels):
    random = np.random.default_rng(seed)
    scorer, matrix = scorer_and_matrix(kind, random, 5, 6, levels)
    seen, true = random.random((5, 6)) < 0.5, random.integers(0, 30, IMAGES)
    with mock.patch.object(product, "_PAIRS_AT_ONCE", 1 + seed % 40):
        summary = scorer.summarise(torch.tensor(true), torch.tensor(seen), torch.ones(5, 6, dtype=torch.bool))
    best = 1 / np.exp((matrix - matrix.max(axis=1, keepdims=True)) / 0.07).sum(axis=1)
    np.testing.assert_allclose(1 - summary.softmax(summary.best_scores), 1 - best, rtol=1e-4, atol=1e-15)


@given(seed=st.integers(0, 10**6), levels=st.sampled_from([0, 1, 4]))
def test_ties_are_settled_as_in_the_dense_metrics(seed, levels):
    random = np.random.default_rng(seed)
    scorer, matrix = scorer_and_matrix("additive", random, 3, 3, levels)
    seen, true = random.permutation(9).reshape(3, 3) < 5, np.arange(IMAGES) % 9
    summary = scorer.summarise(torch.tensor(true), torch.tensor(seen), torch.ones(3, 3, dtype=torch.bool))
    found, expected = CzslMetrics(summary, true, seen)(once(IMAGES)), dense_metrics(matrix, true, seen.ravel(), 3)
    # Two images' softmax values can be equal on paper and differ in the last bit, so the paper's curve is left out.
    for name in expected.keys() - {"hm", "auc"}:
        assert found[name] == pytest.approx(expected[name]), name


@given(
    seed=st.integers(0, 10**6),
    attrs=st.integers(1, 60),
    objs=st.integers(1, 60),
    levels=st.sampled_from([0, 2, 30, 1000]),
    cross_size=st.sampled_from([0, 0.01, 0.3, 300]),
    seen_share=st.sampled_from([0.05, 0.5, 1]),
    k=st.integers(1, 3),
)
def test_ruling_out_pairs_by_a_bound_changes_nothing(seed, attrs, objs, levels, cross_size, seen_share, k):
    random = np.random.default_rng(seed)
    of_attr, of_obj, cross = (
        torch.tensor(random.integers(-levels, levels + 1, shape) / 7)
        for shape in ((IMAGES, attrs), (IMAGES, objs), (attrs, objs))
    )
    scorer = AdditiveScorer(of_attr, of_obj, cross * cross_size)
    candidates = (random.random((attrs, 1)) < 0.9) & (random.random(objs) < 0.9) | (attrs * objs < 50)
    seen, true = random.random((attrs, objs)) < seen_share, random.integers(0, attrs * objs, IMAGES)
    assume(candidates.any())
    with mock.patch.dict(matrices._ELEMENTS, cpu=3000), mock.patch.object(additive, "_FIRST_WIDTH", 2):
        bounded, whole = (
            scorer.summarise(*map(torch.tensor, (true, seen, candidates)), k=k, softmax=softmax)
            for softmax in (False, True)
        )
    for name in vars(whole).keys() - {"softmax_sum"}:
        np.testing.assert_array_equal(getattr(bounded, name), getattr(whole, name))


@given(seed=st.integers(0, 10**6), ruled_out=st.sampled_from([0, 0.3, 0.97]), k=st.integers(1, 3))
def test_the_search_for_unseen_pairs_allows_for_concepts_that_are_never_predicted(seed, ruled_out, k):
    random = np.random.default_rng(seed)
    of_attr, of_obj = (
        torch.tensor(np.where(random.random(shape) < ruled_out, -np.inf, random.integers(-30, 31, shape) / 7))
        for shape in ((IMAGES, 35), (IMAGES, 45))
    )
    scorer, seen = AdditiveScorer(of_attr, of_obj), torch.tensor(random.random((35, 45)) < 0.5)
    arguments = torch.tensor(random.integers(0, 35 * 45, IMAGES)), seen, torch.ones_like(seen)
    searched, whole = scorer.summarise(*arguments, k=k), Scorer.summarise(scorer, *arguments, k=k)
    for name in vars(whole).keys() - {"softmax_sum"}:
        np.testing.assert_array_equal(getattr(searched, name), getattr(whole, name))
