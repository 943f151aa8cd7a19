"""The standard benchmarks: their names and their published counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tasks.datasets.labels import Split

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


BENCHMARKS = {
    "mit-states": Benchmark(
        "MIT-States",
        ("mit-states", "mit_states", "mitstates", "release_dataset"),
        (115, 245),
        {"train": (30_338, 1_262, 0), "val": (10_420, 300, 300), "test": (12_995, 400, 400)},
    ),
    "ut-zappos": Benchmark(
        "UT-Zappos",
        ("ut-zappos", "ut-zap50k", "ut_zappos", "ut-zappos50k", "ut-zap50k-images"),
        (16, 12),
        {"train": (22_998, 83, 0), "val": (3_214, 15, 15), "test": (2_914, 18, 18)},
    ),
    # The published pair counts of C-GQA's validation split may be swapped.
    "cgqa": Benchmark(
        "C-GQA",
        ("cgqa", "c-gqa"),
        (413, 674),
        {"train": (26_920, 5_592, 0), "val": (7_280, 1_252, 1_040), "test": (5_098, 888, 923)},
    ),
    "vaw-czsl": Benchmark(
        "VAW-CZSL",
        ("vaw-czsl", "vaw_czsl", "vaw"),
        (440, 541),
        {"train": (72_203, 11_175, 0), "val": (9_524, 2_121, 2_322), "test": (10_856, 2_449, 2_470)},
        confirmed=False,
    ),
    "clothing16k": Benchmark(
        "Clothing16K",
        ("clothing16k", "clothing"),
        (9, 8),
        {"train": (7_242, 18, 0), "val": (5_515, 10, 10), "test": (3_413, 9, 8)},
        confirmed=False,
    ),
    "waterbirds": Benchmark(
        "Waterbirds",
        ("waterbirds", "waterbird_complete95_forest2water2", "waterbirds_v1.0"),
        (2, 2),
        {"train": (4_795, 4, 0), "val": (1_199, 4, 0), "test": (5_794, 4, 0)},
    ),
    "celeba": Benchmark(
        "CelebA",
        ("celeba", "celeba-dataset", "celeba_v1.0"),
        (2, 2),
        {"train": (162_770, 4, 0), "val": (19_867, 4, 0), "test": (19_962, 4, 0)},
    ),
}
# The number of training images of each pair, by pair number. Regenerated copies of Waterbirds differ only in these.
TRAINING_GROUPS = {"waterbirds": [3_498, 56, 184, 1_057], "celeba": [22_880, 71_629, 1_387, 66_874]}
OLD_CGQA = (453, 870)


def named_by(folder: Path) -> str | None:
    """Return the name of the benchmark that the folder's name suggests, or None."""
    return next((name for name, known in BENCHMARKS.items() if folder.name.lower() in known.folders), None)
