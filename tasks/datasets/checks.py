"""Finding what would make a dataset's results wrong or misleading: leaks, copies, and labels that are in doubt.

A *leak* is a test image that is also among the training or validation images. Images count as the same if they share
their file's content, their group or their vector. An array of `firsts` gives each row the first row that is the same.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tasks.account import Item, Use
from tasks.datasets.labels import SPLITS, STAND_INS, Labels, Manifest, PromptKind, Split, first_rows
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS, OLD_CGQA, TRAINING_GROUPS
from tasks.datasets.records import WHOLE_NUMBER, unpunctuated
from tasks.errors import InputError, counted, first_few

Rows = NDArray[np.int64]

_BOX = re.compile(r"box|rect|polygon|^(x|y|cx|cy|left|top)[\W_]*(\d|min|max|cent\w+|tl|br)?$", re.IGNORECASE)


def find_overlap(labels: Labels, firsts: Rows, split: Split, others: Collection[Split]) -> dict[int, int]:
    """Map the row of each image of `split` to that of the same image among the `others`, in any repeated split."""
    overlap: dict[int, int] = {}
    for repeat in map(labels.at_seed, labels.repeats or [None]):
        known, rows, other_rows = np.full(len(firsts), -1), repeat.rows(split), np.hstack([*map(repeat.rows, others)])
        known[firsts[other_rows]] = other_rows
        rows = rows[known[firsts[rows]] >= 0]
        overlap |= zip(rows.tolist(), known[firsts[rows]].tolist(), strict=True)
    return overlap


def find_copies(firsts: Rows) -> dict[int, int]:
    """Map the row of each image to the first row that is the same, if that is an earlier one."""
    return {row: int(firsts[row]) for row in np.flatnonzero(firsts != np.arange(len(firsts))).tolist()}


def describe_leaks(name: str, manifest: Manifest, vectors: Mapping[str, Rows]) -> dict[str, str]:
    """Return a message on the leaks of the dataset `name`, by what the images share. A test image counts only once.

    `vectors` may add the `firsts` of a model's vectors, under the noun for those.
    """
    messages, counted_rows = {}, set[int]()
    shared = {"content": first_rows(manifest.table["digest"]), "group": first_rows(manifest.table["group"]), **vectors}
    for noun, firsts in shared.items():
        overlap = find_overlap(manifest.labels, firsts, "test", ("train", "val"))
        if not (leaks := {row: other for row, other in overlap.items() if row not in counted_rows}):
            continue
        counted_rows.update(leaks)
        about = (
            f"dataset {name!r} has {counted(len(leaks), 'test image')} with the same {noun} as a training or "
            "validation image, which makes the results look too good"
        )
        if not manifest.accepts_leaks:
            about += f". {_advice(manifest, noun)}. If a published split has to stay as it is, set "
            about += f"`accept_leaks: true` on {name!r}"
            if manifest.made_split:  # taking some rows out changes the split, which may part any other copies
                leaks = find_copies(firsts)
                about += f". In all, there {'is 1 copy' if len(leaks) == 1 else f'are {len(leaks):,} copies'}"
        messages[noun] = f"{about}:{list_alike(manifest, leaks, by_group=noun == 'group')}"
    return messages


def disputed_pairs(name: str, manifest: Manifest) -> Iterator[str]:
    """Yield a message if a tested pair is seen only through files that have another label under another name."""
    pair, split = ("attr", "obj"), pl.col("split")
    is_disputed = pl.col("digest").is_not_null() & (pl.struct(pair).n_unique().over("digest") > 1)
    table = manifest.table.with_row_index().with_columns(is_disputed=is_disputed)
    is_doubtful = (pl.col("is_disputed") | (split != "train")).all() & (split == "test").any()
    doubtful = table.filter(is_doubtful.over(pair), split == "train").join(table, "digest")
    rivals = doubtful.filter((pl.col("attr") != pl.col("attr_right")) | (pl.col("obj") != pl.col("obj_right")))
    if len(rivals) and not manifest.made_split:
        yield (
            f"dataset {name!r}: a pair counts as seen only through identical files with different labels. Keep one of "
            f"each, or set `accept_leaks: true`:{list_alike(manifest, dict(rivals['index', 'index_right'].rows()))}"
        )


def describe_vectors(
    name: str, manifest: Manifest, copies: Mapping[int, int], is_collapsed: bool
) -> tuple[str | None, str | None]:
    """Return a message on the leaks that only a model's vectors show, and a warning about other equal vectors.

    `copies` maps a row to the first that has the same one.
    """
    firsts, table = np.arange(len(manifest.table)), manifest.table
    files = first_rows(table["digest"].fill_null(table["image"]))
    if is_collapsed and files.any():  # such a model makes no result look good
        return None, "all images have nearly the same embedding. Check that they are not blank, and the weights."
    firsts[list(copies)] = list(copies.values())
    leaked = set(firsts[list(find_overlap(manifest.labels, firsts, "test", ("train", "val")))].tolist())
    others = {row: first for row, first in copies.items() if first not in leaked and files[row] != files[first]}
    about = f"{counted(len(others), 'image')} with the same embedding as a different file. They may be copies, or look "
    warning = f"{about}blank to the model:{list_alike(manifest, others)}" if others else None
    return describe_leaks(name, manifest, {"embedding": firsts}).get("embedding") if leaked else None, warning


def _advice(manifest: Manifest, noun: str) -> str:
    """Say how to get rid of a leak. A split that orch makes knows of groups and files, but of no model's vectors."""
    if manifest.trains_on:
        advice = f"Take them out of this dataset, or their like out of {manifest.trains_on!r}"
        return f"{advice}. If two different groups merely have one name, rename one" if noun == "group" else advice
    if noun in ("content", "group"):
        return "Take them out, or add `resplit: true` to have a split made that keeps them on one side"
    if manifest.made_split:
        return "Keep only one image of each vector, or give its images one value in a column that `columns.group` names"
    return "Take them out or, if the images differ, check how they were embedded"


def list_alike(manifest: Manifest, alike: Mapping[int, int], *, by_group: bool = False) -> str:
    """List some images beside those that they are like, with their splits, and first those whose labels differ."""
    side, lines = pl.lit("") if manifest.seeds else pl.format(" ({})", "split").fill_null(""), []
    named = manifest.table.select(pl.col("image") + side, pl.concat_str("attr", "obj", separator=" "), "group")
    for (image, pair, group), (other, other_pair, _) in (map(named.row, rows) for rows in alike.items()):
        labelled = "" if pair == other_pair else f", labelled {pair!r} and {other_pair!r}"
        lines.append(f"{group}: {image} and {other}" if by_group else f"{image} = {other}{labelled}")
    return first_few(sorted(lines, key=lambda line: ", labelled " not in line))


def dataset_warnings(name: str, manifest: Manifest) -> Iterator[str]:
    """Yield what the user should know before trusting results on the dataset `name`, other than its leaks."""
    labels, start = manifest.labels, f"dataset {name!r}"
    yield from (*manifest.warnings, *manifest.split_notes)
    if difference := differing_counts(manifest):
        yield f"{start}: {difference}"
    if count := int(labels.lacks_attr.sum()):
        yield (
            f"{start} gives no attribute for {counted(count, 'training image')}, so it serves only `robustness`, and "
            "`weighted_acc` is undefined"
        )
    attrs, objs, affected = labels.untrained()
    if attrs or objs:
        concepts = first_few([f"attribute {attr}" for attr in attrs] + [f"object {obj}" for obj in objs])
        yield (
            f"{start}: no training image shows {counted(len(attrs), 'attribute')} and {counted(len(objs), 'object')}, "
            f"so they have no primitive. Methods without text get the pair of {counted(affected, 'test image')} "
            f"wrong:{concepts}"
        )
    firsts = first_rows(manifest.table["digest"].set(manifest.table["split"].is_null(), None))
    leaks, images = find_overlap(labels, firsts, "test", ("train", "val")), manifest.images
    copies = {a: b for a, b in find_copies(firsts).items() if images[a] != images[b] and (a in leaks) == (b in leaks)}
    if copies:
        about = f"{start}: {counted(len(copies), 'image')} with the same content as another; each counts:"
        yield about + list_alike(manifest, copies)
    if shared := find_overlap(labels, first_rows(manifest.table["group"]), "val", ["train"]):
        yield (
            f"{start} has {counted(len(shared), 'validation image')} with the same group as a training image, so "
            "settings may be chosen less well. `resplit: true` keeps each group on one side:"
            + list_alike(manifest, shared, by_group=True)
        )


def differing_counts(manifest: Manifest) -> str | None:
    """Describe how a copy of a benchmark differs from the published counts. Return None if no difference is known."""
    if manifest.benchmark is None or not (known := BENCHMARKS[manifest.benchmark]).confirmed:
        return None
    labels, ending = manifest.labels, "Its results cannot be compared with published ones."
    if labels.shape == OLD_CGQA:
        return f"this is the old C-GQA, with 453 attributes and 870 objects, which was replaced in 2021. {ending}"
    found, published = [len(labels.rows(split)) for split in SPLITS], [known.counts[split][0] for split in SPLITS]
    what = "training, validation and test images"
    if found == published and manifest.benchmark in TRAINING_GROUPS and not labels.lacks_attr.any():
        found, published = np.bincount(labels.pairs_of("train")).tolist(), TRAINING_GROUPS[manifest.benchmark]
        what = "training images in its groups"
    if found == published:
        return None
    ours, theirs = (" / ".join(f"{count:,}" for count in counts) for counts in (found, published))
    return f"it has {ours} {what}, and the published {known.title} {theirs}. {ending}"


def require_one_label(manifest: Manifest) -> None:
    """Raise an `InputError` if rows give one image different labels, as several annotators or several boxes do."""
    file = pl.col("path").str.strip_prefix(f"{manifest.source}/".translate(STAND_INS))
    rivals = manifest.table.filter(pl.struct("attr", "obj").n_unique().over(file) > 1)
    rows = pl.format("'{} {}' on {}", "attr", "obj", "place").str.join(", ")
    if lines := rivals.group_by(file, maintain_order=True).agg(line=pl.first("image") + ": " + rows)["line"].to_list():
        advice = "Keep one row of each. If they are of several annotators, `where` can choose one"
        if boxes := [item.name for item in manifest.account if item.kind == "column" and _BOX.search(item.name)]:
            advice = (
                f"By the column {boxes[0]!r}, the rows seem to be boxes. orch embeds whole images, so crop each box to "
                "a file of its own, and list those"
            )
        raise InputError(f"{manifest.origin}: some rows give one image different labels. {advice}:{first_few(lines)}")


def near_twins(labels: Labels) -> Iterator[Item]:
    """Yield a doubt about each label that differs from another only by stray punctuation."""
    fix = "only by punctuation or typography. Spell them alike or, if they differ, set `labels_as_written: true`."
    for noun, names in (("attribute", labels.attrs), ("object", labels.objs)):
        for name, other in _twins(names, list(map(unpunctuated, names))):
            yield Item(noun, name, Use.UNDECIDED, f"differs from {other!r} {fix}")


def bad_words(prompts: Prompts, kind: PromptKind, noun: str, names: Sequence[str]) -> Iterator[Item]:
    """Yield doubts about the labels in a kind of prompt: if they are bare numbers, and if two get the same words."""
    phrases = prompts.phrases | (prompts.in_pairs if kind == "pair" else prompts.in_concepts).phrases
    if all(map(WHOLE_NUMBER.fullmatch, names)) and (bare := [name for name in names if name not in phrases]):
        example = f"`prompts: {{phrases: {{'{bare[0]}': red}}}}`"
        fix = f"Give each number its words, as in {example}, or set `labels_as_written: true`."
        yield Item(noun, bare[0], Use.UNDECIDED, f"is a bare number, which means nothing in a prompt. {fix}")
    for name, other in _twins(names, [" ".join(words.lower().split()) for words in prompts.words(kind, names)]):
        fix = "Give each its own words in `phrases`, or set `labels_as_written: true`."
        yield Item(noun, name, Use.UNDECIDED, f"gets the same prompts as {other!r}. {fix}")


def _twins(names: Sequence[str], keys: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each name with the first that has the same key, if that is another and the key is not empty."""
    firsts = dict(zip(reversed(keys), reversed(names), strict=True))
    return [(name, firsts[key]) for name, key in zip(names, keys, strict=True) if key and firsts[key] != name]
