"""Reading and writing the `.npz` format in which users supply embeddings and `orch embed` exports them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.image_paths import match_names
from tasks.datasets.manifest import image_name
from tasks.encoders import tensor_files
from tasks.encoders.array_file import ArrayFile, Arrays
from tasks.encoders.base import Traits
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, counted, first_few, suggest
from tasks.study.features import layer_name, layer_number
from tasks.study.geometries import GEOMETRIES
from tasks.textfile import require_file

FORMAT_VERSION = 1
SUFFIXES = (".npz", *tensor_files.SUFFIXES)

Named = tuple[Sequence[str], NDArray[np.float32]]

_MODEL_KEY = "model_key"


def write_embeddings(
    file: BinaryIO,
    images: Named,
    texts: Named | None,
    traits: Traits,
    curvature: float | None,
    layers: Mapping[int, NDArray[np.float32]],
    model_key: str | None = None,
) -> None:
    """Write named image and text vectors, with the traits and curvature that a sweep file would otherwise give."""
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "geometry": traits.geometry}
    arrays["zero_shot"] = traits.zero_shot == "vectors"
    if model_key:
        arrays[_MODEL_KEY] = model_key
    for kind, named in (("image", images), ("text", texts)):
        if named:
            arrays |= {f"{kind}s": np.array(named[0], dtype=str), f"{kind}_embeddings": named[1]}
    arrays |= {layer_name(number): vectors for number, vectors in layers.items()}
    np.savez(file, allow_pickle=False, **arrays | ({"curvature": curvature} if curvature else {}))


class EmbeddingFile(ArrayFile):
    """A file with the arrays `images` and `image_embeddings`, and optionally `texts` and `text_embeddings`.

    An array `layer_N` has a row for each image too. The file is an `.npz` file, or one of those that
    `tasks.encoders.tensor_files` reads.
    """

    content, version = "the embeddings", FORMAT_VERSION

    def header(self) -> tuple[Traits, float | None]:
        """Return the traits and the curvature that the file states, or their defaults. No vector is read."""
        with self._open() as arrays:
            if ("texts" in arrays) != ("text_embeddings" in arrays):
                raise InputError(f"{self.path}: `texts` and `text_embeddings` go together. Save both, or neither.")
            self._require_version(arrays)
            if (geometry := self._value(arrays, "geometry", "U", "euclidean")) not in GEOMETRIES:
                raise InputError(f"{self.path}: unknown `geometry` {geometry!r}. {suggest(geometry, GEOMETRIES)}")
            curvature, plain = self._value(arrays, "curvature", "iuf", 0), self._value(arrays, "zero_shot", "b", True)
            layers = tuple(sorted(filter(None, map(layer_number, arrays))))
            traits = Traits(geometry, "texts" in arrays, "vectors" if plain else "lost", layers=layers)
            return traits, float(curvature) if 0 < curvature < np.inf else None

    def model_key(self) -> str | None:
        """Return the hash that identifies the model and its preprocessing, if `orch embed` recorded one."""
        with self._open() as arrays:
            return self._value(arrays, _MODEL_KEY, "U", None)

    def image_names(self) -> set[str]:
        """Return the normalised names of the images that the file has a vector for."""
        with self._open() as arrays:
            return set(map(image_name, self._names(arrays, "image")))

    def lacking(self, names: Sequence[str]) -> list[str]:
        """Return those of the images that the file has no vector for."""
        present = match_names(names, self.image_names())
        return [name for name in names if name not in present]

    def images(self, names: Sequence[str], layer: int | None = None) -> NDArray[np.float32]:
        """Return the `(n, d)` vectors of the named images, in the order given: the output's, or those of a layer."""
        fix = "`images` must hold the dataset's image names as its table writes them"
        return self._select("image", layer_name(layer) if layer else "image_embeddings", names, "image", fix)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """Return the `(n, d)` vectors of the prompts, in the order given."""
        fix = "Add them to `texts`, or set `prompts` in the sweep file to the wording that was embedded"
        return self._select("text", "text_embeddings", prompts, "prompt", fix)

    def _select(self, kind: str, array: str, wanted: Sequence[str], noun: str, fix: str) -> NDArray[np.float32]:
        names, vectors = self._read(kind, array)
        rows: dict[str, int] = {}
        for row, name in enumerate(map(image_name, names) if kind == "image" else names):
            if (other := rows.setdefault(name, row)) != row and not _nearly_equal(vectors[row], vectors[other]):
                raise InputError(f"{self.path}: `{kind}s` holds {name!r} twice, with different vectors. Keep one.")
        if kind == "image":
            rows = {name: rows[stored] for name, stored in match_names(wanted, rows).items()}
        if missing := [repr(name) for name in dict.fromkeys(wanted) if name not in rows]:
            example = f" Its first is {names[0]!r}." if names else ""
            raise InputError(
                f"{self.path}: no embedding for {counted(len(missing), noun)}. {fix}.{example} Missing:"
                + first_few(missing)
            )
        # Selecting rows copies them. That is needed for a file of tensors, which may be mapped into memory and change.
        order = [rows[name] for name in wanted]
        if order != list(range(len(vectors))) or self.path.suffix.lower() in tensor_files.SUFFIXES:
            vectors = vectors[order]
        with np.errstate(over="ignore"):  # an overflow is reported below, as infinite
            chosen = np.ascontiguousarray(vectors, dtype=np.float32)
        if flaws := [f"{wanted[row]!r} {flaw}" for row, flaw in flawed_rows(chosen).items()]:
            raise InputError(f"{self.path}: `{array}` is unusable. Embed these again:{first_few(flaws)}")
        return chosen

    def _read(self, kind: str, array: str) -> tuple[list[str], NDArray[Any]]:
        with self._open() as arrays:
            names, vectors = self._names(arrays, kind), self._array(arrays, array)
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or len(vectors) != len(names) or not vectors.shape[1]:
            raise InputError(
                f"{self.path}: `{array}` must be numbers, one row for each of the {len(names):,} "
                f"`{kind}s`, but is {vectors.dtype}{vectors.shape}."
            )
        return names, vectors

    @contextmanager
    def _open(self) -> Iterator[Arrays]:
        if self.path.suffix.lower() in tensor_files.SUFFIXES:
            require_file(self.path, self.content)
            yield tensor_files.read_tensor_file(self.path)
        else:
            with super()._open() as arrays:
                yield arrays


def _nearly_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two vectors are equal up to the rounding error that differs from batch to batch."""
    return bool(np.linalg.norm(first.astype(float) - second) <= 1e-2 * np.linalg.norm(first.astype(float)))
