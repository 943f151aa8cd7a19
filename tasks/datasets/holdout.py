"""A seeded split into training, validation and test images.

Some pairs are held out of training, but every attribute and every object keeps training images. Images that must stay
on one side, such as identical files or those of one patient, form a *cluster*, and are assigned together. Pairs and
clusters are ordered by hashes, so a split is the same on every machine and for any order of the rows.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, model_validator

from tasks.datasets.labels import Split, tidy_label
from tasks.errors import InputError, first_few, nearest
from tasks.spec import Spec

Pair = tuple[str, str]
Unseen = Mapping[Pair, float]  # the held-out pairs, each with the fraction of its clusters that goes to `val`


class Cluster(NamedTuple):
    """Images that stay on one side: the first of their `name`s in the alphabet, their `rows`, and their `pairs`."""

    name: str
    rows: list[int]
    pairs: set[Pair]


def seeded_fraction(seed: int, *names: str) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the seed and the names."""
    text = "\0".join([str(seed), *names]).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48


@dataclass(frozen=True)
class Holdout:
    """One seed's way of splitting. `val_share` and `test_share` are fractions of each seen pair's clusters."""

    seed: int
    val_share: float
    test_share: float

    def choose_unseen(self, pairs: Collection[Pair], share: float) -> dict[Pair, float]:
        """Choose a `share` of the pairs to hold out of training. Give each the fraction of it that goes to `val`.

        A pair can be held out only if its attribute and its object each remain in another seen pair. Pairs that leave
        both in at least two seen pairs are chosen first. Held-out pairs alternate between `test` and `val`. If there is
        only one, it is shared between them, as choosing settings needs an unseen pair in `val`.
        """
        attrs, objs = Counter(attr for attr, _ in pairs), Counter(obj for _, obj in pairs)
        wanted = math.ceil(share * len(pairs))
        ordered = sorted(pairs, key=lambda pair: self._fraction(*pair))
        unseen: dict[Pair, float] = {}
        for least in (2, 1):
            for attr, obj in ordered:
                if len(unseen) < wanted and (attr, obj) not in unseen and min(attrs[attr], objs[obj]) > least:
                    unseen[attr, obj] = len(unseen) % 2
                    attrs[attr] -= 1
                    objs[obj] -= 1
        return dict.fromkeys(unseen, 0.5) if len(unseen) == 1 else unseen

    def assign(
        self, images: Sequence[str], pairs: Sequence[Pair], numbers: Iterable[int], unseen: Unseen
    ) -> list[Split | None]:
        """Return each image's split, given its name, its pair and its cluster's number. An unusable image gets None."""
        members = defaultdict(list)
        for row, number in enumerate(numbers):
            members[number].append(row)
        clusters = (Cluster(min(images[r] for r in rows), rows, {pairs[r] for r in rows}) for rows in members.values())
        ordered = sorted(clusters, key=lambda cluster: self._fraction(cluster.name))
        sides = self._draw_sides(ordered, unseen)
        _train_every_concept(ordered, sides, unseen)
        _clear_training_of_unseen_pairs(ordered, sides, unseen)
        splits = {row: sides[cluster.name] for cluster in ordered for row in cluster.rows}
        return [None if splits[row] == "train" and pair in unseen else splits[row] for row, pair in enumerate(pairs)]

    def _draw_sides(self, ordered: Sequence[Cluster], unseen: Unseen) -> dict[str, Split]:
        """Share out the clusters of each pair. Those that show several seen pairs are shared out as one more set."""
        strata: defaultdict[Pair | None, list[str]] = defaultdict(list)
        for cluster in ordered:
            seen = [pair for pair in cluster.pairs if pair not in unseen]
            if seen:
                strata[seen[0] if len(seen) == 1 else None].append(cluster.name)
            else:
                strata[min(cluster.pairs, key=lambda pair: (unseen[pair], pair))].append(cluster.name)
        sides: dict[str, Split] = {}
        for pair, names in strata.items():
            val, test = self._sizes(pair, len(names), unseen)
            sizes: dict[Split, int] = {"test": test, "val": val, "train": len(names) - test - val}
            sides |= zip(names, (split for split, size in sizes.items() for _ in range(size)), strict=True)
        return sides

    def _sizes(self, pair: Pair | None, count: int, unseen: Unseen) -> tuple[int, int]:
        """Return how many of a pair's `count` clusters go to `val`, and how many to `test`."""
        if pair is not None and pair in unseen:
            val = int(unseen[pair] * count)
            return val, count - val
        if pair is None:  # there may be only a few large clusters, and each split needs one
            test, val = (max(round(s * count), math.ceil(s)) for s in (self.test_share, self.val_share))
        else:  # random rounding keeps the overall shares right when many pairs have few images
            test = int(self.test_share * count + self._fraction("test", *pair))
            val = int(self.val_share * count + self._fraction("val", *pair))
        test = min(test, count - 1)
        return min(val, count - 1 - test), test

    def _fraction(self, *names: str) -> float:
        return seeded_fraction(self.seed, *names)


def _seen_concepts(clusters: Sequence[Cluster], unseen: Collection[Pair]) -> set[tuple[int, str]]:
    """Return the attributes, as `(0, name)`, and objects, as `(1, name)`, of the seen pairs in some clusters."""
    pairs = {pair for cluster in clusters for pair in cluster.pairs if pair not in unseen}
    return {concept for pair in pairs for concept in enumerate(pair)}


def _train_every_concept(ordered: Sequence[Cluster], sides: dict[str, Split], unseen: Collection[Pair]) -> None:
    """Move a cluster into training if it has a concept that training lacks. Only clusters of several pairs can."""
    trained = _seen_concepts([cluster for cluster in ordered if sides[cluster.name] == "train"], unseen)
    for cluster in reversed(ordered):
        if len(cluster.pairs) > 1 and not (concepts := _seen_concepts([cluster], unseen)) <= trained:
            sides[cluster.name] = "train"
            trained |= concepts


def _clear_training_of_unseen_pairs(ordered: Sequence[Cluster], sides: dict[str, Split], unseen: Unseen) -> None:
    """Move the clusters that show a held-out pair out of training, unless that costs a concept or half of training.

    If they stay, their images of the held-out pairs cannot be used.
    """
    training = [cluster for cluster in ordered if sides[cluster.name] == "train"]
    mixed = [cluster for cluster in training if any(pair in unseen for pair in cluster.pairs)]
    rest = [cluster for cluster in training if not any(pair in unseen for pair in cluster.pairs)]
    moved, kept = (sum(len(cluster.rows) for cluster in some) for some in (mixed, rest))
    if mixed and moved <= kept and _seen_concepts(mixed, unseen) <= _seen_concepts(rest, unseen):
        for cluster in mixed:
            sides[cluster.name] = "val" if all(unseen.get(pair, 1) == 1 for pair in cluster.pairs) else "test"


def _named_pair(given: Any) -> str | Pair:
    if isinstance(given, dict) and given.keys() == {"attr", "obj"}:
        given = [given["attr"], given["obj"]]
    if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(name, str | int) for name in given):
        return str(given[0]), str(given[1])
    if not isinstance(given, str):
        raise ValueError("expected an attribute and an object, as in `sliced banana` or `[sliced, banana]`")
    return given


NamedPairs = Annotated[
    tuple[Annotated[str | Pair, BeforeValidator(_named_pair)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class UnseenPairs(Spec):
    """The key `unseen_pairs`: the held-out pairs whose images go to `test`, and those whose images go to `val`.

    A pair in both is shared between them. A plain list in a sweep file stands for both.
    """

    test: NamedPairs
    val: NamedPairs = ()

    @model_validator(mode="wrap")
    @classmethod
    def _from_list(cls, given: Any, validate: Any) -> Any:
        named = validate(given if isinstance(given, dict | cls) else {"test": given, "val": given})
        if not named.test:
            raise ValueError("the list is empty. Name a pair, or delete the key to have pairs drawn")
        return named

    def among(self, pairs: Collection[Pair], origin: str) -> dict[Pair, float]:
        """Find the named pairs among a dataset's `pairs`, and give each the fraction of its images that goes to `val`.

        Raises:
            InputError: If a name fits no pair or several, or a concept would be left with no training image.
        """
        known: defaultdict[str | tuple[str, ...], list[Pair]] = defaultdict(list)
        for pair in pairs:
            known[_key(pair)].append(pair)
            known[_key(" ".join(pair))].append(pair)

        def find(name: str | Pair) -> Pair:
            found, shown = known.get(_key(name), []), name if isinstance(name, str) else " ".join(name)
            if not found:
                hint = nearest(shown, map(" ".join, pairs)).strip() or "Write an attribute and an object."
                raise InputError(f"{origin}: `unseen_pairs` names {shown!r}, but no image has that pair. {hint}")
            if len(found) > 1:
                raise InputError(f"{origin}: {shown!r} in `unseen_pairs` fits several pairs. Write it as [attr, obj].")
            return found[0]

        test, val = set(map(find, self.test)), set(map(find, self.val))
        unseen = dict.fromkeys(test, 0.0) | dict.fromkeys(val, 1.0) | dict.fromkeys(test & val, 0.5)
        trained = {concept for pair in pairs if pair not in unseen for concept in enumerate(pair)}
        if lost := sorted(name for _, name in {c for pair in unseen for c in enumerate(pair)} - trained):
            raise InputError(
                f"{origin}: `unseen_pairs` leaves these with no training image. Keep a pair of each:{first_few(lost)}"
            )
        return unseen


def _key(name: str | Pair) -> str | tuple[str, ...]:
    """Return a pair's name in a form that ignores letter case and spacing."""
    return tidy_label(name).lower() if isinstance(name, str) else tuple(tidy_label(part).lower() for part in name)
