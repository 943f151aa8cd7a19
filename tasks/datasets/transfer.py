"""Joining one dataset's training and validation images with another's test images, for `train_from`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import NO_ATTR, NO_SPLIT, SPLITS, Labels
from tasks.datasets.manifest import Manifest
from tasks.errors import InputError


def join_manifests(fitted: Manifest, tested: Manifest, fitted_name: str) -> tuple[Manifest, list[list[int]]]:
    """Return the joined manifest, and the rows that it takes from `fitted` and then from `tested`.

    Labels are matched by name, whatever their letter case. The names of the images from `fitted` start with
    `fitted_name`, as both datasets may have an image of one name. The images' `source` stays that of `tested`, so the
    joined manifest cannot find the others' files.

    Raises:
        InputError: If the two datasets have no attribute, or no object, in common.
    """
    ours, theirs = fitted.labels, tested.labels
    attrs, objs = _match(ours.attrs, theirs.attrs), _match(ours.objs, theirs.objs)
    for kind, concepts, matched in (("attribute", ours.attrs, attrs), ("object", ours.objs, objs)):
        if not set(concepts) & set(matched.values()) and NO_ATTR not in concepts:
            raise InputError(
                f"{tested.origin}: it has no {kind} in common with {fitted_name!r}, which `train_from` names. Labels "
                f"are matched by name: it has {next(iter(matched))!r}, and the other {concepts[0]!r}."
            )
    pairs = [ours.names_of(pair) for pair in ours.pairs.tolist()]
    pairs += [(attrs[attr], objs[obj]) for attr, obj in map(theirs.names_of, theirs.pairs.tolist())]
    unsplit = Labels.from_names([attr for attr, _ in pairs], [obj for _, obj in pairs], [None] * len(pairs))

    def joined_splits(seed: int | None) -> NDArray[np.int8]:
        first, second = (labels.at_seed(seed if labels.repeats else None).splits for labels in (ours, theirs))
        test = SPLITS.index("test")
        parts = np.where(first == test, NO_SPLIT, first), np.where(second == test, second, NO_SPLIT)
        return np.concatenate(parts, dtype=np.int8)

    repeats = {seed: joined_splits(seed) for seed in theirs.repeats or ours.repeats}
    labels = replace(unsplit, splits=joined_splits(next(iter(repeats), None)), repeats=repeats, is_drawn=ours.is_drawn)
    if ours.clusters is not None:  # only those of the training images matter
        labels = replace(labels, clusters=np.pad(ours.clusters, (0, len(theirs.pairs)), constant_values=-1))
    used = np.flatnonzero((np.stack([labels.splits, *repeats.values()]) != NO_SPLIT).any(axis=0))
    whole = Manifest(
        [*(borrowed_name(fitted_name, image) for image in fitted.images), *tested.images],
        labels,
        tested.source,
        [*fitted.warnings, *fitted.split_notes, *tested.warnings, *tested.split_notes],
        origin=tested.origin,
        groups=[*fitted.groups, *tested.groups] if fitted.groups and tested.groups else None,
        account=[*fitted.account, *tested.account],
        trains_on=fitted_name,
        accepts_leaks=tested.accepts_leaks,
        lacking_attr=fitted.lacking_attr,
    )
    joined, start = whole.select(used.tolist()), len(fitted.images)
    rows = [used[used < start].tolist(), (used[used >= start] - start).tolist()]
    return replace(joined, labels=joined.labels.compacted()), rows


def borrowed_name(dataset: str, image: str) -> str:
    """Return the name that an image of `dataset` has among the images of a dataset that trains on it."""
    return f"{dataset}:{image}"


def _match(known: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
    """Map each of `names` to its spelling in `known`, or to itself if that lacks it."""
    spellings = {name.lower(): name for name in known}
    return {name: spellings.get(name.lower(), name) for name in names}
