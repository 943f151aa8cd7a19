from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.records import Record
from tasks.datasets.table import TableSpec
from tests.support.layouts import rows_of


def split(sizes, **keys):
    records = [Record("line", f"{a}/{o}/{n}", f"a{a}", f"o{o}") for (a, o), size in sizes.items() for n in range(size)]
    return TableSpec(format="table", path="t.csv", **keys).split_and_build(Path("t.csv"), records, Path(), ())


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
