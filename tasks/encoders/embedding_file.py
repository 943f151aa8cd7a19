"""Reading the files in which users supply embeddings, and writing those that `orch embed` exports."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tasks.checkpoints.torch_file import Ignored, StoredTensor, UnreadableError, read_saved
from tasks.encoders.array_file import ArrayFile, Arrays
from tasks.encoders.base import Traits
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, counted, first_few, first_line, suggest
from tasks.study.choices import GEOMETRIES, layer_name, layer_number
from tasks.textfile import require_file

FORMAT_VERSION = 1
_TENSOR_SUFFIXES = (".t7", ".pt", ".pth", ".safetensors")
SUFFIXES = (".npz", *_TENSOR_SUFFIXES)

Named = tuple[Sequence[str], NDArray[np.float32]]

_OTHER_NAMES = {
    "images": ("files", "filenames", "file_names", "paths", "image_paths", "image_ids", "names", "ids"),
    "image_embeddings": ("features", "embeddings", "image_features", "feats"),
    "texts": ("prompts",),
    "text_embeddings": ("text_features",),
}
_SETTINGS = ("format_version", "geometry", "curvature", "zero_shot", "model_key")
_MAY_BE_ROW_NUMBERS = ("ids", "image_ids", "names")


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
        arrays["model_key"] = model_key
    for kind, named in (("image", images), ("text", texts)):
        if named:
            arrays |= {f"{kind}s": np.array(named[0], dtype=str), f"{kind}_embeddings": named[1]}
    arrays |= {layer_name(number): vectors for number, vectors in layers.items()}
    np.savez(file, allow_pickle=False, **arrays | ({"curvature": curvature} if curvature else {}))


class EmbeddingFile(ArrayFile):
    """A file with the arrays `images` and `image_embeddings`, and optionally `texts` and `text_embeddings`.

    An array `layer_N` has a row for each image too. The file is of NumPy, of torch or of safetensors.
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
            return self._value(arrays, "model_key", "U", None)

    def images(self, names: Sequence[str], layer: int | None = None) -> NDArray[np.float32]:
        """Return the `(n, d)` vectors of the named images, in the order given: the output's, or those of a layer."""
        array = layer_name(layer) if layer else "image_embeddings"
        vectors, rows = self._read("image", array, self.image_names()), self.image_rows(names)
        self.require_images(names, rows, "no embedding for")
        return self._select(array, vectors, names, rows)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """Return the `(n, d)` vectors of the prompts, in the order given."""
        with self._open() as arrays:
            texts = self._names(arrays, "text")
        vectors = self._read("text", "text_embeddings", texts)
        rows = {text: row for row, text in reversed([*enumerate(texts)])}
        if missing := [repr(prompt) for prompt in dict.fromkeys(prompts) if prompt not in rows]:
            example = f" Its first is {texts[0]!r}." if texts else ""
            raise InputError(
                f"{self.path}: no embedding for {counted(len(missing), 'prompt')}. Add them to `texts`, or set "
                f"`prompts` in the sweep file to the wording that was embedded.{example} Missing:{first_few(missing)}"
            )
        return self._select("text_embeddings", vectors, prompts, rows)

    def _select(
        self, array: str, vectors: NDArray[Any], wanted: Sequence[str], rows: Mapping[str, int]
    ) -> NDArray[np.float32]:
        """Return the rows of the `wanted` names, or raise an `InputError` if one of them is unusable."""
        # Selecting rows copies them. That is needed for a file of tensors, which may be mapped into memory and change.
        order = [rows[name] for name in wanted]
        if order != list(range(len(vectors))) or self.path.suffix.lower() in _TENSOR_SUFFIXES:
            vectors = vectors[order]
        with np.errstate(over="ignore"):  # an overflow is reported below, as infinite
            chosen = np.ascontiguousarray(vectors, dtype=np.float32)
        if flaws := [f"{wanted[row]!r} {flaw}" for row, flaw in flawed_rows(chosen).items()]:
            raise InputError(f"{self.path}: `{array}` is unusable. Embed these again:{first_few(flaws)}")
        return chosen

    def _read(self, kind: str, array: str, names: Sequence[str]) -> NDArray[Any]:
        """Return an array that must have one vector for each of the `names`."""
        with self._open() as arrays:
            vectors = self._array(arrays, array)
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or len(vectors) != len(names) or not vectors.shape[1]:
            raise InputError(
                f"{self.path}: `{array}` must be numbers, one row for each of the {len(names):,} "
                f"`{kind}s`, but is {vectors.dtype}{vectors.shape}."
            )
        firsts: dict[str, int] = {}
        for row, name in enumerate(names):
            if (other := firsts.setdefault(name, row)) != row and not _nearly_equal(vectors[row], vectors[other]):
                raise InputError(f"{self.path}: `{kind}s` holds {name!r} twice, with different vectors. Keep one.")
        return vectors

    @contextmanager
    def _open(self) -> Iterator[Arrays]:
        require_file(self.path, self.content)
        is_of_tensors = self.path.suffix.lower() in _TENSOR_SUFFIXES
        with nullcontext(_read_tensor_file(self.path)) if is_of_tensors else super()._open() as arrays:
            yield arrays


def _nearly_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two vectors are equal up to the rounding error that differs from batch to batch."""
    return bool(np.linalg.norm(first.astype(float) - second) <= 1e-2 * np.linalg.norm(first.astype(float)))


def _read_tensor_file(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of a torch or safetensors file, under their names in an `.npz` file. None of its code is run.

    Raises:
        InputError: If the file is damaged, holds other objects than tensors and text, or names no images.
    """
    try:
        stored, metadata = read_saved(path)
    except UnreadableError as error:
        raise InputError(f"{error}.") from None
    if not isinstance(stored, Mapping):
        raise InputError(
            f"{path}: it does not say which vector is which image's. Save a dict, as in "
            '{"images": names, "image_embeddings": vectors}.'
        )

    stored = {**{name: _json_or_text(text) for name, text in metadata.items()}, **stored}

    def array(value: Any) -> NDArray[Any]:
        if isinstance(part := value[0] if type(value) in (list, tuple) and value else value, Ignored):
            raise InputError(
                f"{path}: it holds a {type(part).__name__}, which is never loaded. Save only tensors, and names as "
                "plain text."
            )
        if isinstance(value, StoredTensor):
            return (tensor.float() if (tensor := value.load()).is_floating_point() else tensor).numpy()
        if isinstance(value, list | tuple) and value and isinstance(value[0], StoredTensor | np.ndarray):
            return np.stack([array(row).ravel() for row in value])
        return np.asarray(value)

    keys = {name: _key_for(path, name, stored) for name in _OTHER_NAMES}
    try:
        if not keys["image_embeddings"] and (named := _vector_by_name(stored)):
            return {"images": np.array(list(named)), "image_embeddings": array(list(named.values()))}
        if not keys["images"] or not keys["image_embeddings"]:
            raise InputError(
                f"{path}: expected `images` (or `files`) with `image_embeddings` (or `features`), or a vector under "
                f"each image's name. It has: {', '.join(map(str, list(stored)[:10])) or 'nothing'}. In a safetensors "
                "file, `images` is a JSON list in the metadata."
            )
        keys |= {name: name for name in stored if name in _SETTINGS or layer_number(str(name))}
        arrays = {name: array(stored[key]) for name, key in keys.items() if key}
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        raise InputError(f"{path}: its vectors must be dense and equally wide ({first_line(error)}).") from None
    if keys["images"] in _MAY_BE_ROW_NUMBERS and all(str(name).isdecimal() for name in arrays["images"].ravel()):
        raise InputError(
            f"{path}: `{keys['images']}` holds only numbers, which may count rows and name no image. Save each image's "
            "name as `images`; if these numbers are the names, rename the key."
        )
    return arrays


def _key_for(path: Path, name: str, stored: Mapping[Any, Any]) -> str | None:
    """Return a file's key for one of the arrays, or raise an `InputError` if it has two kinds of vector."""
    found = [key for key in (name, *_OTHER_NAMES[name]) if key in stored]
    if name == "image_embeddings" and name not in found and len(found) > 1:
        raise InputError(
            f"{path}: `{found[0]}` and `{found[1]}` could each be the vectors. Call the right one `{name}`."
        )
    return next(iter(found), None)


def _vector_by_name(stored: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the vectors of a file that has one under each image's name, or nothing if it is laid out otherwise."""
    tensors = {str(name): value for name, value in stored.items() if hasattr(value, "shape")}
    return tensors if all(tuple(value.shape[:-1]) in ((), (1,)) for value in tensors.values()) else {}


def _json_or_text(text: str) -> Any:
    """Return a value of a safetensors file's metadata. Names are JSON lists there, as a tensor holds no text."""
    try:
        return json.loads(text)
    except ValueError:
        return text
