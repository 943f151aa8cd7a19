"""The `czsl` format: the common layout of MIT-States, UT-Zappos, VAW-CZSL, Clothing16K and C-GQA."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tasks.checkpoints.torch_file import UnreadableError, read_saved
from tasks.datasets.layout import find_root, locate_images, search, under
from tasks.datasets.manifest import Manifest
from tasks.datasets.pair_lists import read_pair_lists
from tasks.datasets.published import AUTHORS_SPLITS, BENCHMARKS, named_by, recognise
from tasks.datasets.records import Record, Records, build_manifest
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, MissingInputError, counted, first_few
from tasks.spec import SweepPath
from tasks.textfile import require_file

METADATA = "metadata_compositional-split-natural.t7"

_UNUSED = "NA"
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
        if len(kept) < len(numbered):
            notes.append(
                f"{file}: {counted(len(numbered) - len(kept), 'record')} left out, as no list has their pairs."
            )
        numbered = kept
        trained = {(r["attr"], r["obj"]) for _, r in kept if r["set"] == "train"}
        for pairs, what in (
            (lists["train"] - trained, "with no training image, which count as unseen"),
            (trained - lists["train"], "too few: these have training images, and count as seen"),
        ):
            if pairs:
                names = first_few([" ".join(pair) for pair in sorted(pairs)], limit=5)
                notes.append(f"{lists_folder / 'train_pairs.txt'} lists {counted(len(pairs), 'pair')} {what}:{names}")
    records = [Record(f"record {n}", r["image"], r["attr"], r["obj"], r["set"]) for n, r in numbered]
    manifest = build_manifest(file, Records.of(records), root, notes, listed - {(r.attr, r.obj) for r in records})
    paths = _locate(root, file.parent, images, [record for _, record in numbered])
    return replace(manifest, paths=paths, benchmark=recognise(root, manifest.labels))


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
    names = (
        "images",
        "images/images",
        "release_dataset/images",
        "_images",
        "ut-zap50k-images",
        "images/ut-zap50k-images",
    )
    places = [base / name for base in dict.fromkeys((home, root)) for name in names]
    places += [root.parent / "release_dataset/images", root.parent / "ut-zap50k-images", home]
    folders = [chosen] if chosen else [folder for folder in places if folder.is_dir() or folder == places[0]]
    return locate_images(root, len(records), [under(root, folder, each) for folder in folders for each in spellings])


def _find_metadata(root: Path) -> Path:
    for pattern in (METADATA, "metadata*.t7", "metadata*.t7.gz"):
        if len(files := search(root, pattern, depth=1)) > 1:
            raise InputError(
                f"{root}: it holds several splits. Give one as the path:{first_few(list(map(str, files)))}"
            )
        if files:
            return files[0]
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
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in _KEYS):
            raise InputError(f"{path}, record {number}: expected text for each of {', '.join(_KEYS)}.")
    return [{key: value for key, value in record.items() if isinstance(value, str)} for record in records]
