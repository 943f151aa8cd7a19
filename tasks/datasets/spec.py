"""A dataset's entry in a sweep file: the keys that all formats share, and the steps from its files to its split."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, model_validator

from tasks.account import settle, unused_rows
from tasks.datasets.checks import near_twins, require_one_label
from tasks.datasets.holdout import Holdout, UnseenPairs, seeded_fraction
from tasks.datasets.labels import SPLITS, Split
from tasks.datasets.manifest import Manifest, first_rows
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS, has_published_sizes
from tasks.errors import InputError, counted
from tasks.likeness import linked_rows
from tasks.spec import NamedSpec

MAX_SPLITS = 100

Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]

_SPLIT_KEYS = ("seed", "unseen_share", "val_share", "test_share", "unseen_pairs")
_SEED: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0)])
_LISTED_SEED: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=2**32)])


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
        is_benchmark = self.format in BENCHMARKS or has_published_sizes(manifest)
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
            manifest = self._keep_split(manifest)
        elif self.train_from:
            manifest = replace(manifest, table=manifest.table.with_columns(split=pl.lit("test")))
        else:
            manifest = _train_on_all(manifest)
        require_splits(manifest, needed)
        return manifest

    def _keep_split(self, manifest: Manifest) -> Manifest:
        """Return the manifest with the split that it came with, unless a key asks for another."""
        if given := self.split_keys():
            raise InputError(
                f"{manifest.origin}: these images have their own split, so `{given[0]}` does nothing. Delete it, or "
                "add `resplit: true` to set that split aside."
            )
        return manifest if manifest.labels.groups is None else replace(manifest, table=_clustered(manifest.table))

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
