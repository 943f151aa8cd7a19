"""The `precomputed` encoder: embeddings that are already in an `.npz` file."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from tasks.catalog import GEOMETRIES
from tasks.datasets.base import image_name
from tasks.encoders.base import ModelSpec
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, counted, first_few
from tasks.spec import SweepPath, one_of
from tasks.textfile import require_file

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class PrecomputedSpec(ModelSpec):
    """Embeddings at `path`, where `{dataset}` stands for the dataset's name."""

    path: SweepPath
    geometry: Annotated[str, one_of(GEOMETRIES)] = "euclidean"
    curvature: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check_curvature(self) -> Self:
        if self.geometry == "hyperbolic" and self.curvature is None:
            raise ValueError("hyperbolic embeddings need the model's `curvature`, as in `curvature: 1.0`")
        if self.geometry != "hyperbolic" and self.curvature is not None:
            raise ValueError("`curvature` goes with `geometry: hyperbolic` only. Add that, or delete the curvature")
        return self

    def file_for(self, dataset: str) -> "EmbeddingFile":
        """The dataset's file. It is not opened yet."""
        return EmbeddingFile(Path(str(self.path).replace("{dataset}", dataset)))


class EmbeddingFile:
    """An `.npz` with `images` and `image_embeddings`, and perhaps `texts` and `text_embeddings`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has_text(self) -> bool:
        """Whether the file holds prompts. Only its table of contents is read."""
        with self._open() as arrays:
            if ("texts" in arrays) != ("text_embeddings" in arrays):
                raise InputError(f"{self.path}: `texts` and `text_embeddings` go together. Save both, or neither.")
            return "texts" in arrays

    def images(self, names: Sequence[str]) -> NDArray[np.float32]:
        """The vectors of these images."""
        fix = "`images` must hold the dataset's image names as its table writes them"
        return self._select("image", names, "image", fix)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """The vectors of these prompts."""
        fix = "Add them to `texts`, or set `prompts` in the sweep file to the wording that was embedded"
        return self._select("text", prompts, "prompt", fix)

    def _select(self, kind: str, wanted: Sequence[str], noun: str, fix: str) -> NDArray[np.float32]:
        names, vectors = self._read(kind)
        rows: dict[str, int] = {}
        for row, name in enumerate(map(image_name, names) if kind == "image" else names):
            if (other := rows.setdefault(name, row)) != row and not _alike(vectors[row], vectors[other]):
                raise InputError(f"{self.path}: `{kind}s` holds {name!r} twice, with different vectors. Keep one.")
        if missing := [repr(name) for name in dict.fromkeys(wanted) if name not in rows]:
            example = f" Its first is {names[0]!r}." if names else ""
            raise InputError(
                f"{self.path}: no embedding for {counted(len(missing), noun)}. {fix}.{example} Missing:"
                + first_few(missing)
            )
        with np.errstate(over="ignore"):  # an overflow is reported below, as infinite
            chosen = vectors[[rows[name] for name in wanted]].astype(np.float32, copy=False)
        if flaws := [f"{wanted[row]!r} {flaw}" for row, flaw in flawed_rows(chosen).items()]:
            raise InputError(f"{self.path}: `{kind}_embeddings` is unusable. Embed these again:{first_few(flaws)}")
        return chosen

    def _read(self, kind: str) -> tuple[list[str], NDArray[Any]]:
        with self._open() as arrays:
            names, vectors = self._array(arrays, f"{kind}s"), self._array(arrays, f"{kind}_embeddings")
        if names.ndim != 1 or names.dtype.kind not in "USiu":
            raise InputError(f"{self.path}: `{kind}s` must be a flat array of strings, not {names.dtype}{names.shape}.")
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or len(vectors) != len(names) or not vectors.shape[1]:
            raise InputError(
                f"{self.path}: `{kind}_embeddings` must be numbers, one row for each of the {len(names):,} "
                f"`{kind}s`, but is {vectors.dtype}{vectors.shape}."
            )
        return [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names.tolist()], vectors

    @contextmanager
    def _open(self) -> Iterator[np.lib.npyio.NpzFile]:
        require_file(self.path, "the embeddings")
        with self.path.open("rb") as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            except _UNREADABLE:
                raise InputError(f"{self.path}: this is not a whole .npz file. Save it with numpy.savez.") from None
            yield arrays

    def _array(self, arrays: np.lib.npyio.NpzFile, name: str) -> NDArray[Any]:
        if name not in arrays:
            raise InputError(
                f"{self.path}: no array `{name}`; it has {', '.join(arrays) or 'none'}. Save one so named."
            )
        try:
            return arrays[name]
        except _UNREADABLE as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{self.path}: `{name}` holds pickled Python objects, which are never loaded. "
                    "Save strings as numpy.array(values, dtype=str), and vectors as floats."
                ) from None
            raise InputError(f"{self.path}: `{name}` is damaged ({error}). Save the file again.") from None


def _alike(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Equal but for the rounding that differs from batch to batch."""
    return bool(np.linalg.norm(first.astype(float) - second) <= 1e-2 * np.linalg.norm(first.astype(float)))
