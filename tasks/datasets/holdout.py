"""A seeded split for images that come without one. It holds pairs out, and keeps every concept in training."""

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
    """A format whose images may need splitting.

    Attributes:
        seed: Which split it is. Hashes order the pairs and images, so it is the same on every machine, and in any
            order of rows.
        unseen_share: Of the pairs, how many to hold out of training. They go to `test` and `val` in turn.
        val_share: Of each seen pair's images, how many go to `val`.
        test_share: Likewise.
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
        """Say that keys are without effect, as the images have a split of their own."""
        if given := [key for key in _KEYS if key in self.model_fields_set]:
            raise InputError(f"{path}: these images have their own split, so `{given[0]}` does nothing. Delete it.")

    def split_and_build(self, path: Path, records: Sequence[Record], folder: Path, warnings: Sequence[str]) -> Manifest:
        """The manifest of records that have no split."""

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
            ordered = sorted(names, key=self._chance)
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
        """Numbered pairs whose attribute and object each stay in another; first those that leave each in two."""
        attrs, objs = Counter(attr for attr, _ in pairs), Counter(obj for _, obj in pairs)
        wanted, ordered = math.ceil(self.unseen_share * len(pairs)), sorted(pairs, key=lambda pair: self._chance(*pair))
        unseen: dict[Pair, int] = {}
        for least in (2, 1):
            for attr, obj in ordered:
                if len(unseen) < wanted and (attr, obj) not in unseen and min(attrs[attr], objs[obj]) > least:
                    unseen[attr, obj], attrs[attr], objs[obj] = len(unseen), attrs[attr] - 1, objs[obj] - 1
        return unseen

    def _splits(self, pair: Pair, count: int, unseen: Mapping[Pair, int]) -> list[Split]:
        if pair in unseen:
            # A lone unseen pair is shared, or validation could choose nothing.
            share = 0.0 if not self.val_share else 0.5 if len(unseen) == 1 else unseen[pair] % 2
            val = int(share * count)
            test = count - val
        else:  # rounding by chance keeps the shares right over many small pairs
            test = min(int(self.test_share * count + self._chance("test", *pair)), count - 1)
            val = min(int(self.val_share * count + self._chance("val", *pair)), count - 1 - test)
        sizes: dict[Split, int] = {"test": test, "val": val, "train": count - test - val}
        return [split for split, size in sizes.items() for _ in range(size)]

    def _chance(self, *names: str) -> float:
        """A number in [0, 1)."""
        text = "\0".join([str(self.seed), *names]).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
