"""Bootstrap draws against resampled data, and the coverage of their intervals."""

import io
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.labels import Labels
from tasks.metrics.bootstrap import allow_for_drawn_pairs, interval, once, resample, resample_groups
from tasks.metrics.czsl import CzslMetrics, Ordered
from tasks.metrics.observations import Scored
from tasks.metrics.robustness import RobustnessMetrics
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.summary import Summary
from tasks.study.settings import Evaluation
from tests.support.dense import dense_metrics

SEEN = (np.add.outer(np.arange(4), np.arange(4)) % 3) > 0


def scored(random, true, noise=None, k=1):
    """A summary, and the whole matrix, of a method that is right about half of the time."""
    noise = random.normal(size=(2, len(true), 4)) if noise is None else noise
    attrs, objs = (0.05 * (noise + 1.5 * np.eye(4)[np.stack(np.divmod(true, 4))])).astype(np.float32)
    scorer, candidates = AdditiveScorer(torch.tensor(attrs), torch.tensor(objs)), torch.ones(4, 4, dtype=torch.bool)
    summary = scorer.summarise(torch.tensor(true), torch.tensor(SEEN), candidates, k=k)
    return summary, (attrs[:, :, None] + objs[:, None]).reshape(len(true), -1).astype(float)


def part(summary, rows):
    return Summary(*(array[rows] for array in astuple(summary)))


@given(seed=st.integers(0, 10**6), images=st.integers(40, 200))
def test_a_draw_gives_the_metrics_of_the_resampled_images(seed, images):
    random = np.random.default_rng(seed)
    true, rows = np.arange(images) % 16, random.integers(images, size=images)
    (summary, matrix), counts = scored(random, true), np.bincount(rows, minlength=images)[None].astype(np.uint8)
    found = CzslMetrics(summary, true, SEEN)(counts)
    for name, expected in dense_metrics(matrix[rows], true[rows], SEEN.ravel(), 4).items():
        assert found[name] == pytest.approx(expected), name
    right, train = random.random(images) < 0.7, random.integers(16, size=50)
    expected = RobustnessMetrics(right[rows], true[rows], train)(once(images))
    for name, found in RobustnessMetrics(right, true, train)(counts).items():
        assert found == pytest.approx(expected[name]), name


@pytest.mark.parametrize("images", [1, 300, 65_535, 65_536, 70_000])
@pytest.mark.parametrize("draws", [1, 4, 7])
def test_the_running_totals_of_one_draw_never_spill_into_the_next(images, draws):
    random = np.random.default_rng(images)
    counts = random.multinomial(images, np.full(images, 1 / images), size=draws).astype(np.uint8)
    values = random.random(images)
    expected = np.pad(counts[:, values.argsort()].astype(int).cumsum(axis=1), ((0, 0), (1, 0)))
    np.testing.assert_array_equal(Ordered(values, np.ones(images, dtype=bool)).running(counts), expected)


@given(seed=st.integers(0, 10**6))
def test_hm_val_is_the_test_hm_at_the_bias_that_is_best_on_validation_images(seed):
    random, train = np.random.default_rng(seed), np.flatnonzero(SEEN)
    true = np.arange(96) % 16
    (val, _), (test, matrix) = scored(random, true), scored(random, true)
    splits = np.repeat(np.arange(3, dtype=np.int8), [len(train), 96, 96])
    labels = Labels(tuple("abcd"), tuple("wxyz"), np.concatenate([train, true, true]), splits)
    scores = Scored(Evaluation("czsl"), labels, "test", test)
    itself = replace(scores, validation=[scores]).measure().metrics
    assert itself["hm_val"] == pytest.approx(itself["hm_exact"]) and scores.measure().metrics["hm_val"] is None

    result = replace(scores, validation=[replace(scores, split="val", observation=val)]).measure()
    right = (matrix + np.load(io.BytesIO(result.outcomes))["bias"] * ~SEEN.ravel()).argmax(axis=1) == true
    seen, unseen = right[SEEN.ravel()[true]].mean(), right[~SEEN.ravel()[true]].mean()
    assert result.metrics["hm_val"] == pytest.approx(200 * seen * unseen / (seen + unseen))
    assert all(low <= result.metrics[name] <= high for name, (low, high) in result.intervals.items())


def coverage(images, trials):
    """How often each metric's interval, and that of its difference between two methods, holds the population's."""
    random, size = np.random.default_rng(0), 200_000
    true, noise = random.integers(16, size=size), random.normal(size=(2, size, 4))
    methods = [scored(random, true, own)[0] for own in (noise, noise + 0.6 * random.normal(size=noise.shape))]

    def statistic(summary, pairs):
        czsl = CzslMetrics(summary, pairs, SEEN, bias=0.0)
        groups = RobustnessMetrics(summary.seen_pairs[:, 0] % 4 == pairs % 4, pairs // 8, np.arange(2))
        return lambda counts: czsl(counts) | groups(counts)

    first, second = (statistic(method, true)(once(size)) for method in methods)
    hits = {}
    for _ in range(trials):
        rows = random.integers(size, size=images)
        statistics = [statistic(part(method, rows), true[rows]) for method in methods]
        (value, other), (draws, others) = (
            [s(once(images)) for s in statistics],
            [resample(s, images) for s in statistics],
        )
        for name in first:
            low, high = interval(value[name][0], draws[name])
            hits.setdefault(name, []).append(low <= first[name][0] <= high)
            low, high = interval((value[name] - other[name])[0], draws[name] - others[name])
            hits.setdefault(f"difference of {name}", []).append(low <= (first[name] - second[name])[0] <= high)
    return {name: np.mean(found) for name, found in hits.items()}


@pytest.mark.slow
def test_the_intervals_cover_at_about_95_percent():
    found = coverage(images=300, trials=300)
    for name in ("seen", "unseen", "pair_acc", "attr_acc", "obj_acc", "hm_val", "auc_exact", "avg_acc"):
        assert 0.915 <= found[name] <= 0.985 and 0.915 <= found[f"difference of {name}"] <= 0.985, name


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-4, 1e-2, 1e2, 1e4]), ties=st.booleans())
def test_every_calibration_describes_a_method_whatever_its_scale(seed, scale, ties):
    true = np.arange(800) % 16
    summary = scored(np.random.default_rng(seed), true)[0]
    changed = {name: getattr(summary, name) for name in ("seen_scores", "unseen_scores", "true_scores")}
    changed = {name: scale * (values.round(1) if ties else values) for name, values in changed.items()}
    found = CzslMetrics(replace(summary, **changed), true, SEEN, any_scale=True)(once(len(true)))
    for name in ("hm", "hm_field", "auc", "auc_field"):
        assert found[name] == pytest.approx(found[f"{name.partition('_')[0]}_exact"], abs=4), name


def test_a_draw_of_more_images_than_there_are_does_not_spill_either():
    counts = np.full((4, 40_000), 3, np.uint16)
    assert Ordered(np.zeros(40_000), np.ones(40_000, bool)).running(counts)[:, -1].tolist() == [120_000] * 4


def test_the_interval_of_drawn_pairs_has_the_spread_of_the_pairs():
    """Each of 40 unseen pairs is all right or all wrong, so there are only 40 observations, however many images."""
    seen, pairs = np.arange(1000).reshape(10, 100) >= 40, np.arange(40).repeat(100)

    def statistic(counts):
        return {"unseen": 100 * (counts * (pairs % 2)).sum(axis=1) / counts.sum(axis=1)}

    of_images = resample(statistic, len(pairs))
    assert of_images["unseen"].std() == pytest.approx(50 / 4000**0.5, rel=0.1)
    assert allow_for_drawn_pairs(of_images, statistic, pairs, seen)["unseen"].std() == pytest.approx(
        50 / 40**0.5, rel=0.1
    )


@pytest.mark.parametrize(("groups", "studies"), [(80, 60), (16, 60)])
@pytest.mark.slow
def test_groups_of_similar_images_name_a_false_winner_at_most_one_time_in_ten(groups, studies):
    members, random, winners = np.repeat(np.arange(groups), 10), np.random.default_rng(0), 0
    true = members % 16
    for _ in range(studies):
        values, draws = [], []
        for _model in range(2):
            noise = random.normal(size=(2, groups, 4))[:, members] + 0.2 * random.normal(size=(2, len(true), 4))
            statistic = CzslMetrics(scored(random, true, noise)[0], true, SEEN, bias=0.0)
            values.append(statistic(once(len(true)))["hm_exact"][0])
            draws.append(resample_groups(statistic, members, SEEN.ravel()[true])["hm_exact"])
        low, high = interval(values[0] - values[1], draws[0] - draws[1])
        winners += not low <= 0 <= high
    assert winners <= studies / 10
