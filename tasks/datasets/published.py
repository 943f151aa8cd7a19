"""The standard benchmarks: their published counts, and finding their files wherever a download put them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from tasks.datasets.labels import SPLITS, Labels, Split
from tasks.datasets.manifest import Manifest
from tasks.errors import InputError, MissingInputError, first_few, nearest

AUTHORS_SPLITS = (
    "If the split's .t7 file is hard to get, look for it in the repository of the paper's authors; no pair lists are "
    "needed beside it: https://github.com/nis-research/compositionality-with-primitives/tree/306bef89/data"
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z")
_IMAGE_FOLDERS = ("images", "_images", "img_align_celeba", "ut-zap50k-images")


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


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, or an empty list if the folder does not exist.

    Hidden entries, such as those that archivers and desktops leave behind, are skipped.
    """
    try:
        with os.scandir(folder) as found:
            return sorted((e for e in found if not e.name.startswith((".", "__MACOSX"))), key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"{folder}: cannot read this folder ({error.strerror}).") from None


def walk(folder: Path, above: tuple[Path, ...] = (), *, strict: bool = True) -> Iterator[tuple[str, ...]]:
    """Yield the relative path of each file under a folder, as a tuple of its parts.

    Symbolic links are followed unless they form a cycle. A subfolder that cannot be read is an error if `strict`, and
    is otherwise yielded like a file.
    """
    above = (*above, folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir() or not (strict or os.access(entry, os.R_OK | os.X_OK)):
            if entry.name.lower() not in ("thumbs.db", "desktop.ini"):
                yield (entry.name,)
        elif Path(entry.path).resolve() not in above:
            yield from ((entry.name, *parts) for parts in walk(Path(entry.path), above, strict=strict))


def find_root(path: Path) -> Path:
    """Return the dataset folder that `path` refers to.

    This is `path` itself if it is a folder, and its parent if it is a file. If `path` does not exist but is named after
    a benchmark, a sibling folder with another of that benchmark's names is used.

    Raises:
        InputError: If no folder is found, or `path` is an archive.
    """
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return path
    if os.path.exists(path):  # noqa: PTH110
        if path.name.lower().endswith(_ARCHIVES):
            raise InputError(
                f"{path}: this is an archive. Unpack it, as `orch data get --archive` does, and give the folder."
            )
        return path.parent
    siblings = {entry.name.lower(): entry for entry in entries(path.parent) if entry.is_dir()}
    for name in BENCHMARKS[benchmark].folders if (benchmark := named_by(path)) else ():
        if name in siblings:
            return Path(siblings[name].path)
    advice = f"Run `orch data get {benchmark}`, or correct" if benchmark else "Correct"
    guess = nearest(path.name, [entry.name for entry in siblings.values()])
    raise MissingInputError(f"{path}: no such folder. {guess}{advice} the dataset's path.")


def search(root: Path, pattern: str, *, depth: int = 2) -> list[Path]:
    """Return the shallowest entries under `root` whose lower-cased names match the glob `pattern`.

    The search descends at most `depth` levels of subfolders, and does not enter folders of images.
    """
    level = [root]
    for _ in range(depth + 1):
        found = [entry for folder in level for entry in entries(folder)]
        if matches := [Path(entry.path) for entry in found if fnmatch(entry.name.lower(), pattern)]:
            return matches
        level = [Path(entry.path) for entry in found if entry.name not in _IMAGE_FOLDERS and entry.is_dir()]
    return []


def one_file(root: Path, *patterns: str, depth: int = 2) -> Path | None:
    """Return the file under `root` that matches the first pattern to match any, or raise an `InputError` on several."""
    files = next(filter(None, (search(root, pattern, depth=depth) for pattern in patterns)), [])
    if len(files) > 1:
        raise InputError(f"{root}: it holds several splits. Give one as the path:{first_few(list(map(str, files)))}")
    return files[0] if files else None


def locate_images(root: Path, folders: Iterable[Path], spellings: Sequence[Sequence[str | None]]) -> list[str]:
    """Return each image's path under `root`: that of its first name to be found in the first of some `folders`.

    Each of the `spellings` has a name, or None, for every image. An image that is found nowhere gets the path that it
    would have where most others were found.
    """

    @cache
    def listing(folder: str) -> frozenset[str]:
        try:
            return frozenset(os.listdir(root / folder))  # noqa: PTH208
        except (OSError, ValueError):
            return frozenset()

    found, layouts = dict[int, str](), []
    for start, names in product((os.path.relpath(folder, root) for folder in folders), spellings):
        paths = (
            (row, f"{start}/{name}".rpartition("/")) for row, name in enumerate(names) if name and row not in found
        )
        new = {row: f"{folder}/{file}" for row, (folder, _, file) in paths if file in listing(folder)}
        layouts.append((len(new), start, names))
        found |= new
    _, start, names = max(layouts, key=lambda layout: layout[0])
    return [found.get(row) or f"{start}/{name or spellings[0][row]}" for row, name in enumerate(names)]
