"""The `{train,val,test}_pairs.txt` beside a `.t7`. They give the vocabulary, and never an image's split."""

from collections.abc import Collection
from pathlib import Path

from tasks.datasets.labels import SPLITS, Split
from tasks.errors import InputError
from tasks.textfile import read_text

Pair = tuple[str, str]


def read_pair_lists(folder: Path, recorded: Collection[Pair], notes: list[str]) -> dict[Split, set[Pair]] | None:
    """Each split's listed pairs, spelled as in the `recorded` ones; or None unless all three lists are there."""
    paths = {split: folder / f"{split}_pairs.txt" for split in SPLITS}
    if absent := [path.name for path in paths.values() if not path.is_file()]:
        if len(absent) < len(paths):
            notes.append(f"{folder} lacks {' and '.join(absent)}, so the pairs are taken from the records alone.")
        return None
    attrs, objs = ({_plain(name): name for name in names} for names in zip(*recorded, strict=True))
    lines = {_plain(" ".join(pair)): pair for pair in recorded}

    def pair_of(path: Path, number: int, line: str) -> Pair:
        if "+" not in line and _plain(line) in lines:  # either label may hold spaces
            return lines[_plain(line)]
        parts = line.split("+" if "+" in line else None, 1)
        if len(parts) < 2 or not all(map(str.strip, parts)):
            raise InputError(
                f"{path}, line {number}: expected `attribute object` or `attribute+object`, not {line[:80]!r}."
            )
        return attrs.get(_plain(parts[0]), parts[0].strip()), objs.get(_plain(parts[1]), parts[1].strip())

    return {
        split: {
            pair_of(path, n, line) for n, line in enumerate(read_text(path, notes).split("\n"), start=1) if line.strip()
        }
        for split, path in paths.items()
    }


def _plain(label: str) -> str:
    return " ".join(label.replace("_", " ").lower().split())
