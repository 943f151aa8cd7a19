"""Finding leaks: test images that are also among the training or validation images.

Images count as the same if they share an *identity*, which is their group, their file's content or their stored vector.
An image whose identity is None is like no other.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import Enum

import numpy as np

from tasks.datasets.labels import SPLITS, Labels, Split
from tasks.datasets.manifest import Manifest
from tasks.errors import InputError, counted, first_few

Identities = Sequence[Hashable | None]


class Shared(Enum):
    """What two images have in common. Each value is the noun for messages."""

    CONTENT = "content"
    VECTOR = "stored vector"
    GROUP = "group"


def find_overlap(labels: Labels, identities: Identities, split: Split, others: Collection[Split]) -> dict[int, int]:
    """Map the row of each image of `split` to that of an image of `others` with its identity, in any repeated split."""
    overlap: dict[int, int] = {}
    for repeat in map(labels.at_seed, labels.repeats or [None]):
        known = {identities[row]: row for other in others for row in repeat.rows(other).tolist()}
        known.pop(None, None)
        overlap |= {row: known[identities[row]] for row in repeat.rows(split).tolist() if identities[row] in known}
    return overlap


def describe_leaks(name: str, manifest: Manifest, identities: Mapping[Shared, Identities]) -> list[str]:
    """Return a message for each way in which the dataset `name` leaks. A test image counts in only the first."""
    messages, counted_rows = [], set[int]()
    for shared, identity_of in identities.items():
        overlap = find_overlap(manifest.labels, identity_of, "test", ("train", "val"))
        if not (leaks := {row: other for row, other in overlap.items() if row not in counted_rows}):
            continue
        counted_rows.update(leaks)
        about = (
            f"dataset {name!r} has {counted(len(leaks), 'test image')} with the same {shared.value} as a training or "
            "validation image, which makes the results look too good"
        )
        if not manifest.accepts_leaks:
            about += f". {_advice(manifest, shared)}. If a published split has to stay as it is, set "
            about += f"`accept_leaks: true` on {name!r}"
            if manifest.made_split:  # taking some rows out changes the split, which may part any other copies
                leaks = find_copies(identity_of)
                about += f". In all, there {'is 1 copy' if len(leaks) == 1 else f'are {len(leaks):,} copies'}"
        messages.append(f"{about}:{list_alike(manifest, leaks, identity_of if shared is Shared.GROUP else None)}")
    return messages


def refuse_leaks(manifest: Manifest, messages: Sequence[str]) -> None:
    """Raise an `InputError` with the messages of `describe_leaks`, unless the dataset accepts its leaks."""
    if messages and not manifest.accepts_leaks:
        raise InputError("\n".join(messages))


def find_copies(identities: Identities) -> dict[int, int]:
    """Map the row of each image to the first row with its identity, if that is an earlier one."""
    first: dict[Hashable, int] = {}
    rows = ((row, first.setdefault(identity, row)) for row, identity in enumerate(identities) if identity is not None)
    return {row: other for row, other in rows if row != other}


def list_alike(manifest: Manifest, alike: Mapping[int, int], groups: Identities | None = None) -> str:
    """List some images beside those that they are like. Their splits are named unless the split is repeated."""
    sides = np.array([*(f" ({split})" for split in SPLITS), ""])[manifest.labels.splits]

    def named(row: int) -> str:
        return manifest.images[row] + ("" if manifest.labels.repeats else str(sides[row]))

    if groups:
        return first_few([f"{groups[row]}: {named(row)} and {named(other)}" for row, other in alike.items()])
    return first_few([f"{named(row)} = {named(other)}" for row, other in alike.items()])


def _advice(manifest: Manifest, shared: Shared) -> str:
    """Say how to get rid of a leak. A split that orch makes knows of groups and files, but of no model's vectors."""
    if manifest.trains_on:
        advice = f"Take them out of this dataset, or their like out of {manifest.trains_on!r}"
        if shared is Shared.GROUP:
            return f"{advice}. If two different groups merely have one name, rename one"
        return advice
    if shared is not Shared.VECTOR:
        return "Take them out, or add `resplit: true` to have a split made that keeps them on one side"
    if manifest.made_split:
        return "Keep only one image of each vector, or give its images one value in a column that `columns.group` names"
    return "Take them out or, if the images differ, embed them again"
