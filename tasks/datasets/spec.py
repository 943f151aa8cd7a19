"""A dataset's entry in a sweep file: the keys that all formats share, and the steps from its files to its split.

A split that orch makes holds some pairs out of training, but every attribute and every object keeps training images.
Images that must stay on one side, such as identical files or those of one patient, form a *cluster*, and are assigned
together. Pairs and clusters are ordered by hashes, so a split is the same on every machine and for any order of rows.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, model_validator

from tasks.account import settle, unused_rows
from tasks.datasets.checks import near_twins, require_one_label
from tasks.datasets.labels import SPLITS, Manifest, Split, first_rows, tidy_label
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS
from tasks.errors import InputError, counted, first_few, nearest
from tasks.likeness import linked_rows
from tasks.spec import NamedSpec, Spec

Pair = tuple[str, str]
Unseen = Mapping[Pair, float]  # the held-out pairs, each with the fraction of its clusters that goes to `val`
MAX_SPLITS = 100

Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]

_SPLIT_KEYS = ("seed", "unseen_share", "val_share", "test_share", "unseen_pairs")
_SEED: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0)])
_LISTED_SEED: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=2**32)])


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
        ordered = sorted(pairs, key=lambda pair: seeded_fraction(self.seed, *pair))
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
        ordered = sorted(clusters, key=lambda cluster: seeded_fraction(self.seed, cluster.name))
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
            pairs = seen or [min(cluster.pairs, key=lambda pair: (unseen[pair], pair))]
            strata[pairs[0] if len(pairs) == 1 else None].append(cluster.name)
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
            test = int(self.test_share * count + seeded_fraction(self.seed, "test", *pair))
            val = int(self.val_share * count + seeded_fraction(self.seed, "val", *pair))
        test = min(test, count - 1)
        return min(val, count - 1 - test), test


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
        known = defaultdict(list)
        for pair in pairs:
            known[tidy_label(" ".join(pair)).lower()].append(pair)

        def find(name: str | Pair) -> Pair:
            shown = name if isinstance(name, str) else " ".join(name)
            found = known[tidy_label(shown).lower()]
            if not isinstance(name, str):  # it also says where the attribute ends
                found = [pair for pair in found if tidy_label(pair[0]).lower() == tidy_label(name[0]).lower()]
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


def _seeds(given: Any) -> int | tuple[int, ...]:
    if not isinstance(given, list | tuple):
        return _SEED.validate_python(given)
    if not 1 <= len(given) <= MAX_SPLITS:
        raise ValueError(f"expected a seed, or a list of 1 to {MAX_SPLITS} seeds, as in [0, 1, 2, 3, 4]")
    return tuple(dict.fromkeys(map(_LISTED_SEED.validate_python, given)))


class DatasetSpec(NamedSpec, ABC):
    """The base of every dataset format.

    Attributes:
        is_slow_to_open: Whether reading takes seconds however small the dataset is, so that a dry run does without.
        format: The name of the format.
        labels_as_written: Whether every label is taken as it is, even if it looks like a slip or a missing value.
        skip_bad_images: Whether to go on without images that cannot be read. If it is None, the sweep decides.
        prompts: Changes to the sweep's prompts.
        min_per_pair: Pairs with fewer images than this are left out.
        max_per_pair: At most this many images of a pair are kept.
        resplit: Whether orch makes a split even if the dataset comes with one.
        seed: The seed of a split that orch makes, or a list of seeds to repeat the study with.
        unseen_share: The fraction of the pairs that such a split holds out of training.
        unseen_pairs: The pairs to hold out, in place of drawing a share.
        val_share: The fraction of each seen pair's images that go to `val`.
        test_share: The fraction of each seen pair's images that go to `test`.
        train_from: The name of another dataset, which supplies the training and validation images.
        accept_leaks: Whether test images may also be among the training and validation images, with a warning.
    """

    is_slow_to_open: ClassVar[bool] = False

    format: str
    labels_as_written: bool = False
    skip_bad_images: bool | None = None
    prompts: Prompts = Prompts()
    min_per_pair: Count | None = None
    max_per_pair: Count | None = None
    resplit: bool = False
    seed: Annotated[int | tuple[int, ...], BeforeValidator(_seeds)] = 0
    unseen_share: Share = 0.25
    unseen_pairs: UnseenPairs | None = None
    val_share: Share = 0.15
    test_share: Share = 0.25
    train_from: str | None = None
    accept_leaks: bool = False

    _is_tested: bool = PrivateAttr(default=True)

    @model_validator(mode="after")
    def _check_split_keys(self) -> Self:
        if self.val_share + self.test_share >= 1:
            raise ValueError("`val_share` and `test_share` must add up to less than 1")
        if self.unseen_pairs and "unseen_share" in self.model_fields_set:
            raise ValueError("`unseen_pairs` names the pairs that `unseen_share` would draw. Delete one of the two")
        if self.min_per_pair and self.max_per_pair and self.min_per_pair > self.max_per_pair:
            raise ValueError("`min_per_pair` must not be more than `max_per_pair`")
        return self

    @property
    def split_seeds(self) -> tuple[int, ...]:
        """The seeds of the repeated splits. There are none unless `seed` is a list."""
        return () if isinstance(self.seed, int) or not self._is_tested else self.seed

    @property
    def needed_splits(self) -> tuple[Split, ...]:
        """The splits that must have images."""
        return ("train", "test") if self._is_tested else ("train",)

    def for_fitting(self) -> Self:
        """Return the entry for a fit that is not tested. Where orch would make a split, all images are for training."""
        (copy := self.model_copy())._is_tested = False
        return copy

    @abstractmethod
    def read(self) -> Manifest:
        """Return the images and labels that the dataset's files list, with their split if they give one."""

    def download(self) -> None:
        """Get the dataset's files, if they come from the network and are not here yet."""

    def split_keys(self) -> list[str]:
        """Return the keys that this entry sets and that only affect a split that orch makes."""
        return [key for key in _SPLIT_KEYS if key in self.model_fields_set]

    def makes_split(self, *, has_split: bool) -> bool:
        """Return whether orch draws a split, given whether the dataset's files have one."""
        if has_split and not self.resplit:
            return False
        return self.resplit or bool(self.split_keys()) if self.train_from else self._is_tested

    def load(self, needed: Collection[Split] = ("train", "test")) -> Manifest:
        """Read the dataset's labels, and split its images as the keys say. No image is opened.

        Raises:
            InputError: If the labels are missing or malformed, or one of the `needed` splits has no image.
        """
        manifest = self.read()
        twins = () if self.labels_as_written or manifest.benchmark else near_twins(manifest.labels)
        settle(manifest.origin, [*manifest.account, *twins])
        for key in ("resplit", "min_per_pair", "max_per_pair"):
            if getattr(self, key):
                manifest.require_attrs(f"`{key}`")
        # A benchmark that the format does not name is only guessed from its folder or its labels.
        known = BENCHMARKS.get(manifest.benchmark or "")
        is_whole = known is not None and all(len(manifest.labels.rows(s)) == known.counts[s][0] for s in SPLITS)
        is_benchmark = self.format in BENCHMARKS or is_whole
        if not is_benchmark:
            require_one_label(manifest)
        is_as_published = is_benchmark and not self.resplit and not self.train_from
        manifest = replace(manifest, accepts_leaks=self.accept_leaks or is_as_published)
        if self.min_per_pair or self.max_per_pair:
            manifest = _thin(manifest, self.min_per_pair, self.max_per_pair)
        has_split = not manifest.table["split"].has_nulls()
        if self.makes_split(has_split=has_split):
            manifest = self._make_split(manifest)
        elif has_split and not self.resplit:
            if given := self.split_keys():
                raise InputError(
                    f"{manifest.origin}: these images have their own split, so `{given[0]}` does nothing. Delete it, "
                    "or add `resplit: true` to set that split aside."
                )
            if manifest.labels.groups is not None:
                manifest = replace(manifest, table=_clustered(manifest.table))
        elif self.train_from:
            manifest = replace(manifest, table=manifest.table.with_columns(split=pl.lit("test")))
        else:
            manifest = _train_on_all(manifest)
        require_splits(manifest, needed)
        return manifest

    def _make_split(self, manifest: Manifest) -> Manifest:
        """Return the manifest with a new split for each seed, and notes on it."""
        table, labels, origin = _clustered(manifest.table), manifest.labels, manifest.origin
        pairs = list(map(labels.names_of, labels.pairs.tolist()))
        distinct, splits = set(pairs), {}
        clusters = range(len(pairs)) if table["cluster"].has_nulls() else table["cluster"].to_list()
        named = self.unseen_pairs.among(distinct, origin) if self.unseen_pairs else {}
        for seed in (self.seed,) if isinstance(self.seed, int) else self.seed:
            holdout = Holdout(seed, self.val_share, self.test_share)
            unseen = named or holdout.choose_unseen(distinct, self.unseen_share)
            unseen = unseen if self.val_share else dict.fromkeys(unseen, 0.0)
            splits[seed] = pl.Series(f"split {seed}", holdout.assign(manifest.images, pairs, clusters, unseen))
        table = table.with_columns(*splits.values(), split=next(iter(splits.values())))
        manifest = replace(manifest, table=table, seeds=self.split_seeds, is_drawn=not named)

        reason = "`resplit` is set" if self.resplit else "the images come without a split"
        seeds = ", ".join(map(str, splits))
        made = f"each of the seeds {seeds}. The first" if manifest.seeds else f"seed {seeds}. It"
        held_out = f"{len(distinct) - manifest.labels.counts('train')[1]:,} of {len(distinct):,} pairs out of training"
        notes = [f"{origin}: {reason}, so one is made with {made} holds {held_out}, and is saved with the run."]
        if unused := max(each.null_count() for each in splits.values()):
            left = ("up to " if manifest.seeds else "") + counted(unused, "image")
            notes.append(f"{origin}: a split leaves out {left} of held-out pairs, as training needs their group.")
        return replace(manifest, benchmark=None, splitter=self._make_split, split_notes=notes)


def _clustered(table: pl.DataFrame) -> pl.DataFrame:
    """Return a table with clusters of the images that share a name, their content or a group, if there are such."""
    firsts = np.hstack([first_rows(table[column]) for column in ("image", "digest", "group")])
    linked = linked_rows(len(table), np.tile(np.arange(len(table)), 3), firsts)
    distinct, numbers = np.unique(linked, return_inverse=True)
    return table.with_columns(cluster=numbers if len(distinct) < len(table) else None)


def _train_on_all(manifest: Manifest) -> Manifest:
    """Return the manifest with every image in the training split."""
    table = _clustered(manifest.table).with_columns(split=pl.lit("train"))
    return replace(manifest, table=table, benchmark=None, splitter=_train_on_all)


def _thin(manifest: Manifest, least: int | None, most: int | None) -> Manifest:
    """Drop the pairs that have fewer than `least` images, and keep at most `most` images of each other pair.

    Which images are kept depends only on their names, so every repeat of a split uses the same ones. A pair's images
    are taken from its splits in proportion, after one from each.

    Raises:
        InputError: If no pair has `least` images.
    """
    pair, table = ("attr", "obj"), manifest.table.with_row_index()
    if (commonest := table.group_by(pair).len()["len"].sort()[-1]) < (least or 0):
        advice = f"the commonest pair has {commonest:,} images. Lower it."
        raise InputError(f"{manifest.origin}: `min_per_pair` is {least:,}, and {advice}")
    order = pl.Series([seeded_fraction(0, "kept", image) for image in manifest.images])
    turn = (pl.int_range(pl.len()) * (1 / pl.len())).over(*pair, "split")
    table = table.sort(order, maintain_order=True).sort(turn, pl.col("split").cast(pl.Enum(SPLITS)))
    is_kept = (pl.len() >= (least or 0)) & (pl.int_range(pl.len()) < (most or commonest))
    table = table.filter(is_kept.over(pair)).sort("index").drop("index")
    left = unused_rows(len(manifest.table) - len(table), "`min_per_pair` or `max_per_pair` leaves them out")
    return replace(manifest, table=table, listed=(), benchmark=None, account=[*manifest.account, *left])


def require_splits(manifest: Manifest, needed: Collection[Split]) -> None:
    """Raise an `InputError` if one of the `needed` splits has no image, with any of the dataset's seeds."""
    for labels in map(manifest.labels.at_seed, manifest.labels.repeats or [None]):
        counts = {split: len(labels.rows(split)) for split in SPLITS}
        for split in (split for split in needed if not counts[split]):
            found = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
            fix = (
                "There are too few images, or groups of images, to make a split."
                if manifest.made_split
                else f"Give some rows the split {split!r}, or add `resplit: true` to have a split made."
            )
            if split == "test" and counts["train"]:
                fix += " Only `orch fit` can do without."
            noun = "training" if split == "train" else split
            raise InputError(f"{manifest.origin}: no {noun} images ({found}). {fix}")
