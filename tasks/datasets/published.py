"""The standard benchmarks: the names of their folders, and their published counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tasks.datasets.labels import SPLITS, Labels, Split
from tasks.datasets.manifest import Manifest

AUTHORS_SPLITS = (
    "If the split's .t7 file is hard to get, look for it in the repository of the paper's authors; no pair lists are "
    "needed beside it: https://github.com/nis-research/compositionality-with-primitives/tree/306bef89/data"
)


@dataclass(frozen=True)
class Benchmark:
    """A published dataset.

    Attributes:
        title: The dataset's name in papers.
        folders: The names that downloads and common preparation scripts give the dataset's folder.
        shape: The number of attributes and the number of objects.
        counts: For each split, the numbers of images, seen pairs and unseen pairs.
        confirmed: Whether the counts have been checked against a source. Unchecked counts never cause a warning.
    """

    title: str
    folders: tuple[str, ...]
    shape: tuple[int, int]
    counts: Mapping[Split, tuple[int, int, int]]
    confirmed: bool = True


def _counts(*splits: tuple[int, int, int]) -> dict[Split, tuple[int, int, int]]:
    return dict(zip(SPLITS, splits, strict=True))


BENCHMARKS = {
    "mit-states": Benchmark(
        "MIT-States",
        ("mit-states", "mit_states", "mitstates", "release_dataset"),
        (115, 245),
        _counts((30_338, 1_262, 0), (10_420, 300, 300), (12_995, 400, 400)),
    ),
    "ut-zappos": Benchmark(
        "UT-Zappos",
        ("ut-zappos", "ut-zap50k", "ut_zappos", "ut-zappos50k", "ut-zap50k-images"),
        (16, 12),
        _counts((22_998, 83, 0), (3_214, 15, 15), (2_914, 18, 18)),
    ),
    # The published pair counts of C-GQA's validation split may be swapped.
    "cgqa": Benchmark(
        "C-GQA", ("cgqa", "c-gqa"), (413, 674), _counts((26_920, 5_592, 0), (7_280, 1_252, 1_040), (5_098, 888, 923))
    ),
    "vaw-czsl": Benchmark(
        "VAW-CZSL",
        ("vaw-czsl", "vaw_czsl", "vaw"),
        (440, 541),
        _counts((72_203, 11_175, 0), (9_524, 2_121, 2_322), (10_856, 2_449, 2_470)),
        confirmed=False,
    ),
    "clothing16k": Benchmark(
        "Clothing16K",
        ("clothing16k", "clothing"),
        (9, 8),
        _counts((7_242, 18, 0), (5_515, 10, 10), (3_413, 9, 8)),
        confirmed=False,
    ),
    "waterbirds": Benchmark(
        "Waterbirds",
        ("waterbirds", "waterbird_complete95_forest2water2", "waterbirds_v1.0"),
        (2, 2),
        _counts((4_795, 4, 0), (1_199, 4, 0), (5_794, 4, 0)),
    ),
    "celeba": Benchmark(
        "CelebA",
        ("celeba", "celeba-dataset", "celeba_v1.0"),
        (2, 2),
        _counts((162_770, 4, 0), (19_867, 4, 0), (19_962, 4, 0)),
    ),
}
# The number of training images of each pair, by pair number. Regenerated copies of Waterbirds differ only in these.
_TRAINING_GROUPS = {"waterbirds": [3_498, 56, 184, 1_057], "celeba": [22_880, 71_629, 1_387, 66_874]}
_OLD_CGQA = (453, 870)


def named_by(folder: Path) -> str | None:
    """Return the name of the benchmark that the folder's name suggests, or None."""
    return next((name for name, known in BENCHMARKS.items() if folder.name.lower() in known.folders), None)


def recognise(folder: Path, labels: Labels) -> str | None:
    """Return the name of the benchmark that a dataset in the `czsl` layout seems to be, or None.

    The numbers of attributes and objects are tried first, and then the folder's name.
    """
    shapes = {known.shape: name for name, known in BENCHMARKS.items() if known.shape != (2, 2)} | {_OLD_CGQA: "cgqa"}
    return shapes.get(labels.shape) or named_by(folder)


def has_published_sizes(manifest: Manifest) -> bool:
    """Return whether a dataset seems to be a benchmark, and each of its splits has the published number of images."""
    known = BENCHMARKS.get(manifest.benchmark or "")
    return known is not None and all(len(manifest.labels.rows(split)) == known.counts[split][0] for split in SPLITS)


def differing_counts(manifest: Manifest) -> str | None:
    """Describe how a copy of a benchmark differs from the published counts. Return None if no difference is known."""
    if manifest.benchmark is None or not (known := BENCHMARKS[manifest.benchmark]).confirmed:
        return None
    labels, ending = manifest.labels, "Its results cannot be compared with published ones."
    if labels.shape == _OLD_CGQA:
        return f"this is the old C-GQA, with 453 attributes and 870 objects, which was replaced in 2021. {ending}"
    found, published = [len(labels.rows(split)) for split in SPLITS], [known.counts[split][0] for split in SPLITS]
    what = "training, validation and test images"
    if found == published and manifest.benchmark in _TRAINING_GROUPS and not labels.lacks_attr.any():
        found, published = np.bincount(labels.pairs_of("train")).tolist(), _TRAINING_GROUPS[manifest.benchmark]
        what = "training images in its groups"
    if found == published:
        return None
    ours, theirs = (" / ".join(f"{count:,}" for count in counts) for counts in (found, published))
    return f"it has {ours} {what}, and the published {known.title} {theirs}. {ending}"
