"""A seeded split for datasets that come without one.

Some pairs are held out of training, but every attribute and every object keeps training images.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from tasks.datasets.base import DatasetSpec, Manifest, image_name
from tasks.datasets.labels import Split
from tasks.datasets.records import Record, build_manifest, tidy_records
from tasks.errors import InputError

Pair = tuple[str, str]
Share = Annotated[float, Field(ge=0, lt=1)]

_KEYS = ("seed", "unseen_share", "val_share", "test_share")


class HoldoutSpec(DatasetSpec):
    """The base of the dataset formats whose images may come without a split.

    Attributes:
        seed: The seed of the split. Pairs and images are ordered by hashes, so the split is the same on every machine
            and does not depend on the order of the rows.
        unseen_share: The fraction of pairs to hold out of training. Held-out pairs alternate between `test` and `val`.
            If there is only one, its images are split between them.
        val_share: The fraction of each seen pair's images that go to `val`.
        test_share: The fraction of each seen pair's images that go to `test`.
    """

    seed: Annotated[int, Field(ge=0)] = 0
    unseen_share: Share = 0.25
    val_share: Share = 0.15
    test_share: Share = 0.25

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.val_share + self.test_share >= 1:
            raise ValueError("`val_share` and `test_share` must add up to less than 1")
        return self

    def refuse_holdout_keys(self, path: Path) -> None:
        """Raise an `InputError` if `seed` or a share is set. Call this for a dataset that has its own split."""
        if given := [key for key in _KEYS if key in self.model_fields_set]:
            raise InputError(f"{path}: these images have their own split, so `{given[0]}` does nothing. Delete it.")

    def split_and_build(self, path: Path, records: Sequence[Record], folder: Path, warnings: Sequence[str]) -> Manifest:
        """Assign a split to each record, and return the manifest of the records."""

        def split_anew(left_out: Collection[str]) -> Manifest:
            kept = [record for record in listed if image_name(record.image) not in left_out]
            return self.split_and_build(path, kept, folder, warnings)

        listed, notes = records, list(warnings)
        records = tidy_records(path, records, notes)
        members: defaultdict[Pair, set[str]] = defaultdict(set)
        for record in records:
            members[record.attr, record.obj].add(image_name(record.image))
        unseen, splits = self._hold_out(members), dict[tuple[Pair, str], Split]()
        for pair, names in members.items():
            ordered = sorted(names, key=self._uniform)
            splits |= zip(((pair, name) for name in ordered), self._splits(pair, len(names), unseen), strict=True)
        records = [
            record._replace(split=splits[(record.attr, record.obj), image_name(record.image)]) for record in records
        ]
        notes.append(
            f"{path}: the images come without a split, so one is made with seed {self.seed}. It holds {len(unseen):,} "
            f"of {len(members):,} pairs out of training, and is saved with the run."
        )
        return replace(build_manifest(path, records, folder, notes), split_anew=split_anew)

    def _hold_out(self, pairs: Collection[Pair]) -> dict[Pair, int]:
        """Choose the pairs to hold out of training, and number them in the order of choice.

        A pair can be held out only if its attribute and its object each remain in another seen pair. Pairs that leave
        both in at least two seen pairs are chosen first.
        """
        attrs, objs = Counter(attr for attr, _ in pairs), Counter(obj for _, obj in pairs)
        wanted = math.ceil(self.unseen_share * len(pairs))
        ordered = sorted(pairs, key=lambda pair: self._uniform(*pair))
        unseen: dict[Pair, int] = {}
        for least in (2, 1):
            for attr, obj in ordered:
                if len(unseen) < wanted and (attr, obj) not in unseen and min(attrs[attr], objs[obj]) > least:
                    unseen[attr, obj] = len(unseen)
                    attrs[attr] -= 1
                    objs[obj] -= 1
        return unseen

    def _splits(self, pair: Pair, count: int, unseen: Mapping[Pair, int]) -> list[Split]:
        """Return a split for each of the `count` images of a pair. `unseen` is the result of `_hold_out`."""
        if pair in unseen:
            # A single unseen pair is split between `val` and `test`: choosing settings needs an unseen pair in `val`.
            share = 0.0 if not self.val_share else 0.5 if len(unseen) == 1 else unseen[pair] % 2
            val = int(share * count)
            test = count - val
        else:  # random rounding keeps the overall shares right when many pairs have few images
            test = min(int(self.test_share * count + self._uniform("test", *pair)), count - 1)
            val = min(int(self.val_share * count + self._uniform("val", *pair)), count - 1 - test)
        sizes: dict[Split, int] = {"test": test, "val": val, "train": count - test - val}
        return [split for split, size in sizes.items() for _ in range(size)]

    def _uniform(self, *names: str) -> float:
        """Return a pseudo-random number in [0, 1) that depends only on the seed and the names."""
        text = "\0".join([str(self.seed), *names]).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
