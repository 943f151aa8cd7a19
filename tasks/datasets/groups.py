"""Helpers for the group-robustness benchmarks, Waterbirds and CelebA, which give labels and splits as codes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tasks.datasets.czsl import METADATA, read_common_layout
from tasks.datasets.layout import search
from tasks.datasets.manifest import Manifest
from tasks.errors import InputError, MissingInputError


def decoded(codes: Mapping[str, str], value: str, file: Path, place: str, column: str) -> str:
    """Return the label or split that the code `value` stands for.

    `file`, `place` and `column` say where the value was read, for the error message.

    Raises:
        InputError: If `value` is not one of the `codes`.
    """
    if (meaning := codes.get(value.lower().removesuffix(".0"))) is None:
        expected = ", ".join(code for code in codes if code and not code.isalpha())
        raise InputError(f"{file}, {place}: `{column}` must be one of {expected}, but is {value!r}.")
    return meaning


def reorganised(root: Path, benchmark: str, missing: str) -> Manifest:
    """Read a copy of a benchmark that was converted to the `czsl` layout and lacks its original label files.

    Raises:
        MissingInputError: If `root` has no `czsl` metadata either. The message names the `missing` label file.
    """
    if not (files := search(root, METADATA, depth=1)):
        raise MissingInputError(f"{root}: there is no {missing}. See `orch data get {benchmark}`.")
    manifest = read_common_layout(root, files[0])
    objs = tuple("blond" if name == "blonde" else name for name in manifest.labels.objs)
    return replace(manifest, benchmark=benchmark, labels=replace(manifest.labels, objs=objs))
