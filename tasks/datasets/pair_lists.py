"""Reading the `{train,val,test}_pairs.txt` lists that come with a `.t7` metadata file.

The lists give the vocabulary. They never decide an image's split.
"""

from collections.abc import Collection
from pathlib import Path

from tasks.datasets.labels import SPLITS, Split
from tasks.errors import InputError
from tasks.textfile import read_text

Pair = tuple[str, str]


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

    return {
        split: {
            pair_of(path, n, line) for n, line in enumerate(read_text(path, notes).split("\n"), start=1) if line.strip()
        }
        for split, path in paths.items()
    }


def _normalised(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())
