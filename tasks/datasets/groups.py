"""What the group-robustness benchmarks share: labels and splits that are given as codes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tasks.datasets.base import Manifest
from tasks.datasets.czsl import METADATA, read_common_layout
from tasks.datasets.layout import search
from tasks.datasets.records import SPLIT_NAMES
from tasks.errors import InputError, MissingInputError

SPLIT_CODES: Mapping[str, str] = {"0": "train", "1": "val", "2": "test", **SPLIT_NAMES}


def decoded(codes: Mapping[str, str], value: str, file: Path, place: str, column: str) -> str:
    """What a code stands for.

    Raises:
        InputError: If it is unknown.
    """
    if (meaning := codes.get(value) or codes.get(value.lower().removesuffix(".0"))) is None:
        expected = ", ".join(code for code in codes if not code.isalpha())
        raise InputError(f"{file}, {place}: `{column}` must be one of {expected}, but is {value!r}.")
    return meaning


def reorganised(root: Path, benchmark: str, missing: str) -> Manifest:
    """A copy that was put into the common layout, and lost its own lists.

    Raises:
        MissingInputError: Naming the `missing` file, if it is no such copy either.
    """
    if not (files := search(root, METADATA, depth=1)):
        raise MissingInputError(f"{root}: there is no {missing}. See `orch data get {benchmark}`.")
    manifest = read_common_layout(root, files[0])
    objs = tuple("blond" if name == "blonde" else name for name in manifest.labels.objs)
    return replace(manifest, benchmark=benchmark, labels=replace(manifest.labels, objs=objs))
