"""The `czsl` format: the common layout of MIT-States, UT-Zappos, VAW-CZSL, Clothing16K and C-GQA."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tasks.checkpoints.torch_file import UnreadableError, read_saved
from tasks.datasets.holdout import Pair
from tasks.datasets.labels import SPLITS, Split
from tasks.datasets.manifest import Manifest
from tasks.datasets.published import (
    AUTHORS_SPLITS,
    BENCHMARKS,
    find_root,
    locate_images,
    named_by,
    one_file,
    recognise,
    search,
)
from tasks.datasets.records import RECORD, build_manifest, text_table
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, first_few
from tasks.spec import SweepPath
from tasks.textfile import read_text, require_file

METADATA = "metadata_compositional-split-natural.t7"

_UNUSED = "NA"
_ZAPPOS = "ut-zap50k-images"
_KEYS = ("image", "attr", "obj", "set")


class CzslSpec(DatasetSpec):
    """A dataset in the common layout.

    `path` is the dataset's folder or its `.t7` file. Set `images` if the folder of images is somewhere unusual.
    """

    path: SweepPath
    images: SweepPath | None = None

    def read(self) -> Manifest:
        root = find_root(self.path)
        return read_common_layout(root, self.path if self.path.is_file() else _find_metadata(root), self.images)


def read_common_layout(root: Path, file: Path, images: Path | None = None) -> Manifest:
    """Return the manifest of the dataset that a `.t7` metadata file describes.

    An image's split comes from the `set` field of its record. The pair lists cannot give the split, because one pair
    may be in several lists.
    """
    numbered = [(n, r) for n, r in enumerate(read_t7(file), start=1) if _UNUSED not in (r["attr"], r["set"])]
    if not numbered:
        raise InputError(f"{file}: it has no usable record. Download it again.")
    notes: list[str] = []
    lists_folder = file.with_name(file.name.removeprefix("metadata_").partition(".t7")[0])
    lists = read_pair_lists(lists_folder, {(r["attr"], r["obj"]) for _, r in numbered}, notes)
    listed = set().union(*lists.values()) if lists else set()
    if lists:
        kept = [(n, r) for n, r in numbered if (r["attr"], r["obj"]) in listed]
        if unlisted := len(numbered) - len(kept):
            notes.append(f"{file}: {counted(unlisted, 'record')} left out, as no list has their pairs.")
        numbered = kept
        trained = {(r["attr"], r["obj"]) for _, r in kept if r["set"] == "train"}
        for pairs, what in (
            (lists["train"] - trained, "with no training image, which count as unseen"),
            (trained - lists["train"], "too few: these have training images, and count as seen"),
        ):
            if pairs:
                names = first_few([" ".join(pair) for pair in sorted(pairs)], limit=5)
                notes.append(f"{lists_folder / 'train_pairs.txt'} lists {counted(len(pairs), 'pair')} {what}:{names}")
    records = text_table(((f"record {n}", *(record[key] for key in _KEYS)) for n, record in numbered), RECORD)
    paths = _locate(root, file.parent, images, [record for _, record in numbered])
    manifest = build_manifest(file, records, root, notes, locate=lambda _: paths)
    manifest = replace(manifest, listed=listed - {(r["attr"], r["obj"]) for _, r in numbered})
    return replace(manifest, benchmark=recognise(root, manifest.labels))


def read_pair_lists(folder: Path, recorded: Collection[Pair], notes: list[str]) -> dict[Split, set[Pair]] | None:
    """Return the pairs that are listed for each split, or None unless all three lists exist.

    Labels are respelled to match the `recorded` pairs, which come from the `.t7` file. Warnings are added to `notes`.
    """
    paths = {split: folder / f"{split}_pairs.txt" for split in SPLITS}
    if absent := [path.name for path in paths.values() if not path.is_file()]:
        if len(absent) < len(paths):
            notes.append(f"{folder} lacks {' and '.join(absent)}, so the pairs are taken from the records alone.")
        return None
    attrs, objs = ({_normalised(name): name for name in names} for names in zip(*recorded, strict=True))
    lines = {_normalised(" ".join(pair)): pair for pair in recorded}

    def pair_of(path: Path, number: int, line: str) -> Pair:
        if "+" not in line and _normalised(line) in lines:  # either label may hold spaces
            return lines[_normalised(line)]
        parts = line.split("+" if "+" in line else None, 1)
        if len(parts) < 2 or not all(map(str.strip, parts)):
            raise InputError(
                f"{path}, line {number}: expected `attribute object` or `attribute+object`, not {line[:80]!r}."
            )
        return attrs.get(_normalised(parts[0]), parts[0].strip()), objs.get(_normalised(parts[1]), parts[1].strip())

    def pairs_in(path: Path) -> set[Pair]:
        return {pair_of(path, n, line) for n, line in enumerate(read_text(path, notes).split("\n"), 1) if line.strip()}

    return {split: pairs_in(path) for split, path in paths.items()}


def _normalised(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())


def _locate(root: Path, home: Path, chosen: Path | None, records: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the path of each record's image, relative to `root`.

    In a reorganised copy, an image is at the path in its record's `image` field. In a raw download, it is in a folder
    named `attr obj`, or at the path in the `_image` field.

    Args:
        root: The dataset's folder.
        home: The folder of the `.t7` file.
        chosen: The folder of images that the user named, if any. No other folder is then searched.
        records: The records of the `.t7` file.
    """

    def spaced(record: Mapping[str, str]) -> str:
        return record["image"].replace(f"{record['attr']}_{record['obj']}/", f"{record['attr']} {record['obj']}/", 1)

    spellings: list[list[str | None]] = [[r["image"] for r in records], list(map(spaced, records))]
    spellings.append([record.get("_image") for record in records])
    names = ("images", "images/images", "release_dataset/images", "_images", _ZAPPOS, f"images/{_ZAPPOS}")
    places = [base / name for base in dict.fromkeys((home, root)) for name in names]
    places += [root.parent / "release_dataset/images", root.parent / _ZAPPOS, home]
    folders = [chosen] if chosen else [folder for folder in places if folder.is_dir() or folder == places[0]]
    return locate_images(root, folders, spellings)


def _find_metadata(root: Path) -> Path:
    if file := one_file(root, METADATA, "metadata*.t7", "metadata*.t7.gz", depth=1):
        return file
    if search(root, "train_part1.json"):
        raise InputError(
            f"{root}: this is VAW itself, which has many labels an object and no compositional split. "
            "VAW-CZSL is a release of its own: see `orch data get vaw-czsl`."
        )
    name = named_by(root)
    advice = f"Run `orch data get {name}`" if name in BENCHMARKS else "See `orch data get --help`"
    raise MissingInputError(
        f"{root}: there is no {METADATA}, which gives each image's labels and split. It is a download of its own, "
        f"apart from the images. {advice}, or use `format: folders` to have a split made. {AUTHORS_SPLITS}"
    )


def read_t7(path: Path) -> list[dict[str, str]]:
    """Return the records of a `.t7` file. Each record has at least the keys `image`, `attr`, `obj` and `set`.

    Raises:
        InputError: If the file is not a list of such records.
    """
    require_file(path, "the dataset's metadata")
    try:
        records = read_saved(path).content
    except UnreadableError as error:
        raise InputError(f"{error}. It must be the dataset's metadata_*.t7.") from None
    if not isinstance(records, list | tuple):
        raise InputError(f"{path}: this is no list of records; it may be a cache. Give the dataset's metadata_*.t7.")
    if records and all(isinstance(record, dict) and "attr" in record and "set" not in record for record in records):
        raise InputError(
            f"{path}: its records have no `set`, so this is the older split of 2018, which has no validation images "
            f"and tests no seen pair. Published results use {METADATA}, which `orch data get` fetches. To study the "
            "older split, list its images with their splits, and use `format: table`."
        )
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in _KEYS):
            raise InputError(f"{path}, record {number}: expected text for each of {', '.join(_KEYS)}.")
    return [{key: value for key, value in record.items() if isinstance(value, str)} for record in records]
