from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.labels import NO_SPLIT
from tasks.datasets.records import RECORD, build_manifest, text_table
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError
from tests.support.layouts import rows_of

GRID = {(attr, obj): 20 for attr in range(8) for obj in range(6)}


def split(sizes, group_of=None, **keys):
    """Split a dataset that has `sizes[attr, obj]` images of each pair. `group_of(attr, obj, n)` gives their groups."""
    images = [(a, o, n) for (a, o), size in sizes.items() for n in range(size)]
    rows = [("", f"{a}/{o}/{n}", f"a{a}", f"o{o}", None, group_of and str(group_of(a, o, n))) for a, o, n in images]
    records = text_table(rows, [*RECORD, "group"])

    class Listed(DatasetSpec):
        def read(self):
            return build_manifest("t.csv", records, None)

    return Listed(format="listed", **keys).load()


def sides_of(manifest, groups):
    sides = {}
    for group, side in zip(groups, manifest.labels.splits, strict=True):
        sides.setdefault(group, set()).update({side} - {NO_SPLIT})
    return sides.values()


@given(
    st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 5)), st.integers(1, 9)),
    st.integers(0, 9),
    st.floats(0, 0.99),
)
def test_every_concept_stays_in_training_whatever_the_order_of_rows(sizes, seed, share):
    sizes |= {(9, 9): 8}
    first, second = (split(dict(order(sizes.items())), seed=seed, unseen_share=share) for order in (list, reversed))
    assert first.labels.untrained() == ([], [], 0)
    assert sorted(rows_of(first)) == sorted(rows_of(second))


def test_the_shares_and_the_seed():
    sizes = {(attr, obj): 20 for attr in range(8) for obj in range(6)}
    labels = split(sizes).labels
    assert [labels.counts(name) for name in ("train", "val", "test")] == [(432, 36, 0), (228, 36, 6), (300, 36, 6)]
    assert not (labels.mask("val") & labels.mask("test") & ~labels.mask("train")).any()
    assert (split(sizes, seed=1).labels.mask("train") != labels.mask("train")).any()
    assert split(sizes, val_share=0).labels.counts("test")[2] == 12


@pytest.mark.parametrize("name", ["val", "test"])
def test_a_lone_unseen_pair_serves_both_splits(name):
    assert split({(attr, obj): 8 for attr in range(2) for obj in range(2)}).labels.counts(name)[1:] == (3, 1)


@given(st.integers(0, 99), st.integers(8, 200))
def test_a_group_stays_on_one_side_and_no_held_out_pair_is_trained(seed, count):
    random = np.random.default_rng(seed)
    manifest = split(dict.fromkeys(GRID, 6), lambda *_: random.integers(count), seed=seed)
    assert max(map(len, sides_of(manifest, manifest.table["group"]))) == 1
    assert manifest.labels.untrained() == ([], [], 0)
    assert manifest.labels.mask("train").sum() <= 36


def test_products_of_one_pair_each_keep_the_shares():
    labels = split(GRID, lambda a, o, n: (a, o, n // 2)).labels
    assert len(labels.rows("train")) == pytest.approx(432, abs=20)
    assert labels.counts("test")[1:] == (36, 6)


def test_identical_files_stay_on_one_side_in_every_repeat():
    whole = split(GRID, seed=[0, 1, 2])
    contents = {name: f"{name.rpartition('/')[0]}/{int(name.rpartition('/')[2]) // 4}" for name in whole.images}
    usable = replace(whole, table=whole.table.with_columns(digest=pl.Series(contents.values()))).without(())
    for seed in range(3):
        for manifest, most in ((whole, 3), (usable, 1)):
            repeat = manifest.at_seed(seed)
            assert max(map(len, sides_of(repeat, contents.values()))) == most


def test_each_listed_seed_gives_the_split_that_it_gives_alone():
    repeats = split(GRID, seed=[7, 2]).labels.repeats
    assert list(repeats) == [7, 2]
    assert all((splits == split(GRID, seed=seed).labels.splits).all() for seed, splits in repeats.items())


def test_named_pairs_are_held_out():
    labels = split(GRID, unseen_pairs=["A0 o1", ["a2", "o3"]]).labels
    assert np.argwhere(~labels.mask("train")).tolist() == [[0, 1], [2, 3]]
    assert [labels.counts(name)[2] for name in ("val", "test")] == [2, 2]
    labels = split(GRID, unseen_pairs={"test": ["a0 o1"], "val": ["a2 o3"]}).labels
    assert np.argwhere(labels.mask("test") & ~labels.mask("train")).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("pairs", "words"),
    [(["a0 o11"], "Did you mean 'a0 o1'"), ([f"a0 o{obj}" for obj in range(6)], "no training image")],
)
def test_pairs_that_cannot_be_held_out(pairs, words):
    with pytest.raises(InputError, match=words):
        split(GRID, unseen_pairs=pairs)


def test_rare_pairs_are_dropped_and_common_ones_capped():
    labels = split(GRID | {(0, 0): 2, (8, 0): 3, (1, 1): 7}, min_per_pair=4, max_per_pair=10).labels
    counts = np.bincount(labels.pairs).reshape(labels.shape)
    assert (labels.shape, counts[0, 0], counts[1, 1], counts.max()) == ((8, 6), 0, 7, 10)
