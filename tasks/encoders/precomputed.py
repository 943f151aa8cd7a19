"""The kinds of model that are a user's file: `precomputed` embeddings, and `scores` that a model gave elsewhere.

Such a file has a row for each image, and nothing in it is ever unpickled. `orch embed` writes files of embeddings.
"""

import json
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic import Field, model_validator

from tasks.checkpoints.torch_file import Ignored, StoredTensor, UnreadableError, read_saved
from tasks.datasets.files import match_names
from tasks.datasets.labels import PromptKind, image_name
from tasks.encoders.base import FileSpec, Traits
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, counted, first_few, first_line, suggest
from tasks.spec import one_of
from tasks.study.choices import GEOMETRIES, layer_name, layer_number
from tasks.textfile import require_file

Arrays = Mapping[str, NDArray[Any]]

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_FORMAT = 1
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
_ROUNDING = 1e-2  # how far one input's vector may differ from batch to batch, as a fraction of its length
_MAY_BE_ROW_NUMBERS = ("ids", "image_ids", "names")
TRAITS = Traits("", has_text=False, has_vectors=False)

_ARRAYS: dict[PromptKind, str] = {"pair": "scores", "attr": "attr_scores", "obj": "obj_scores"}
_BLOCK = 1 << 23  # how many scores are read at once


class ArrayFile:
    """The file at `path`. `content` says in messages what it should hold."""

    content: str

    def __init__(self, path: Path) -> None:
        self.path = path

    def image_names(self) -> list[str]:
        """Return the normalised name of each row's image."""
        with self._open() as arrays:
            return list(map(image_name, self._names(arrays, "image")))

    def image_rows(self, names: Collection[str]) -> dict[str, int]:
        """Map those of a dataset's image names that the file has to their first rows."""
        rows = {name: row for row, name in reversed([*enumerate(self.image_names())])}
        return {name: rows[stored] for name, stored in match_names(names, rows).items()}

    def require_images(self, names: Sequence[str], found: Collection[str], lack: str, noun: str = "image") -> None:
        """Raise an `InputError` unless all the `names` were `found`. It starts with `lack`, such as `no scores of`."""
        if missing := [repr(name) for name in dict.fromkeys(names) if name not in found]:
            example = "".join(f" Its first is {name!r}." for name in self.image_names()[:1])
            raise InputError(
                f"{self.path}: {lack} {counted(len(missing), noun)}. `images` must hold the dataset's image names as "
                f"its table writes them.{example} Missing:{first_few(missing)}"
            )

    @contextmanager
    def _open(self) -> Iterator[Arrays]:
        require_file(self.path, self.content)
        with self.path.open("rb") as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            except _UNREADABLE:
                raise InputError(f"{self.path}: this is not a whole .npz file. Save it with numpy.savez.") from None
            yield arrays

    def _require_version(self, arrays: Arrays) -> None:
        version = self._value(arrays, "format_version", "iuf", _FORMAT)
        if version > _FORMAT:
            raise InputError(f"{self.path}: it has format {version}; this orch reads up to {_FORMAT}. Upgrade orch.")

    def _names(self, arrays: Arrays, kind: str) -> list[str]:
        names = self._array(arrays, f"{kind}s")
        if names.ndim != 1 or names.dtype.kind not in "USiu":
            raise InputError(f"{self.path}: `{kind}s` must be a flat array of strings, not {names.dtype}{names.shape}.")
        return [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names.tolist()]

    def _value(self, arrays: Arrays, name: str, kinds: str, default: Any) -> Any:
        if name not in arrays:
            return default
        if (array := self._array(arrays, name)).size != 1 or array.dtype.kind not in kinds:
            raise InputError(f"{self.path}: `{name}` must be one value, such as {default!r}. Correct or rename it.")
        return array.item()

    def _array(self, arrays: Arrays, name: str) -> NDArray[Any]:
        with self._reading(arrays, name):
            return arrays[name]

    def _row_blocks(self, name: str, shape: tuple[int, int], step: int) -> Iterator[NDArray[Any]]:
        """Yield a matrix of numbers that must have this shape, `step` rows at a time."""
        with self._open() as arrays, self._reading(arrays, name), zipfile.ZipFile(self.path) as archive:
            member = archive.open(f"{name}.npy")
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            found, is_by_column, dtype = read_header(member)
            if found != shape or dtype.kind not in "fiu":
                raise InputError(f"{self.path}: `{name}` must be numbers of shape {shape}, but is {dtype}{found}.")
            if is_by_column:  # as a transposed array is saved
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(member, copy)
                    copy.flush()
                    whole = np.memmap(copy, dtype, "r", shape=shape, order="F")
                    yield from (whole[start : start + step] for start in range(0, shape[0], step))
                return
            for count in (min(step, shape[0] - start) for start in range(0, shape[0], step)):
                yield np.frombuffer(member.read(count * shape[1] * dtype.itemsize), dtype).reshape(count, shape[1])

    @contextmanager
    def _reading(self, arrays: Arrays, name: str) -> Iterator[None]:
        """Word whatever goes wrong while the block reads one array."""
        if name not in arrays:
            raise InputError(
                f"{self.path}: no array `{name}`; it has {', '.join(arrays) or 'none'}. Save one so named."
            )
        try:
            yield
        except _UNREADABLE as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{self.path}: `{name}` holds pickled Python objects, which are never loaded. "
                    "Save strings as numpy.array(values, dtype=str), and vectors as floats."
                ) from None
            raise InputError(f"{self.path}: `{name}` is damaged ({error}). Save the file again.") from None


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
    arrays: dict[str, Any] = {"format_version": _FORMAT, "geometry": traits.geometry}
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

    content = "the embeddings"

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
        return self._select(array, vectors, names, [rows[name] for name in names])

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
        return self._select("text_embeddings", vectors, prompts, [rows[prompt] for prompt in prompts])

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
            if firsts.setdefault(name, row) != row:
                vector, first = vectors[[row, firsts[name]]].astype(float)
                if not np.linalg.norm(vector - first) <= _ROUNDING * np.linalg.norm(vector):
                    raise InputError(f"{self.path}: `{kind}s` holds {name!r} twice, with different vectors. Keep one.")
        return vectors

    def _select(self, array: str, vectors: NDArray[Any], names: Sequence[str], rows: list[int]) -> NDArray[np.float32]:
        """Return the `rows` that stand for some `names`, or raise an `InputError` if one of them is unusable."""
        # Selecting rows copies them. That is needed for a file of tensors, which may be mapped into memory and change.
        if rows != list(range(len(vectors))) or self.path.suffix.lower() in _TENSOR_SUFFIXES:
            vectors = vectors[rows]
        with np.errstate(over="ignore"):  # an overflow is reported below, as infinite
            chosen = np.ascontiguousarray(vectors, dtype=np.float32)
        if flaws := [f"{names[place]!r} {flaw}" for place, flaw in flawed_rows(chosen).items()]:
            raise InputError(f"{self.path}: `{array}` is unusable. Embed these again:{first_few(flaws)}")
        return chosen

    @contextmanager
    def _open(self) -> Iterator[Arrays]:
        require_file(self.path, self.content)
        is_of_tensors = self.path.suffix.lower() in _TENSOR_SUFFIXES
        with nullcontext(_read_tensor_file(self.path)) if is_of_tensors else super()._open() as arrays:
            yield arrays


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
    values: dict[Any, Any] = dict(metadata)
    for name, text in metadata.items():  # in a safetensors file, names are JSON lists, as a tensor holds no text
        with suppress(ValueError):
            values[name] = json.loads(text)
    stored = values | dict(stored)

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

    keys = {name: next((k for k in (name, *others) if k in stored), None) for name, others in _OTHER_NAMES.items()}
    rivals = [key for key in _OTHER_NAMES["image_embeddings"] if key in stored]
    if len(rivals) > 1 and "image_embeddings" not in stored:
        advice = "Call the right one `image_embeddings`."
        raise InputError(f"{path}: `{rivals[0]}` and `{rivals[1]}` could each be the vectors. {advice}")
    named = {str(name): value for name, value in stored.items() if hasattr(value, "shape")}
    try:
        if named and not keys["image_embeddings"] and all(tuple(v.shape[:-1]) in ((), (1,)) for v in named.values()):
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


class PrecomputedSpec(FileSpec):
    """Embeddings in the file at `path`.

    `geometry` and `curvature` override the values that the file states. `layers` chooses among the file's layers,
    all of which are offered by default. `same_model` vouches that the files which `train_from` joins are of one model.
    """

    geometry: Annotated[str, one_of(GEOMETRIES)] | None = None
    curvature: Annotated[float, Field(gt=0)] | None = None
    same_model: bool = False

    @model_validator(mode="after")
    def _check_curvature(self) -> Self:
        if self.geometry not in (None, "hyperbolic") and self.curvature is not None:
            raise ValueError("`curvature` goes with `geometry: hyperbolic` only. Set that, or delete the curvature")
        return self

    def describe(self, dataset: str) -> tuple[Traits, float | None]:
        """Return the model's traits and curvature, from this entry's keys and the dataset's file of embeddings."""
        file = EmbeddingFile(self.path_for(dataset))
        traits, curvature = file.header()
        geometry = self.geometry or traits.geometry
        if geometry != "hyperbolic" and self.curvature:
            raise InputError(f"{file.path}: `curvature` goes with `geometry: hyperbolic`. Add that key to the model.")
        curvature = self.curvature or curvature if geometry == "hyperbolic" else None
        if geometry == "hyperbolic" and not curvature:
            raise InputError(
                f"{file.path}: hyperbolic embeddings need the model's `curvature`. Add it to the model's keys in the "
                "sweep file, as in `curvature: 1.0`."
            )
        if lacking := [layer_name(number) for number in self.layers if number not in traits.layers]:
            raise InputError(f"{file.path}: no array `{lacking[0]}`. Save one, or change the model's `layers`.")
        return replace(traits, geometry=geometry, layers=self.layers or traits.layers), curvature


class ScoresSpec(FileSpec):
    """The scores in the file at `path`. With `cosines`, they get the paper's calibration as its own methods do."""

    cosines: bool = False

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layers:
            raise ValueError("scores have no `layers`. Delete that key")
        return self


class ScoreFile(ArrayFile):
    """An `.npz` file with `images`, and either `pairs` and `scores`, or `attrs`, `objs` and the scores of each.

    Attributes:
        images: The normalised name of each row's image.
        names: The names of the columns, for the pairs or else for the attributes and for the objects.
        unused: The names of its other arrays.
    """

    content = "the scores"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as arrays:
            self._require_version(arrays)
            kinds: list[PromptKind] = ["attr", "obj"] if {"attr_scores", "obj_scores"} & arrays.keys() else ["pair"]
            if "scores" in arrays and kinds != ["pair"]:
                raise InputError(f"{path}: it has scores of pairs and of concepts. Save each kind as its own model.")
            self.images = self.image_names()
            names = {kind: self._array(arrays, f"{kind}s") for kind in kinds}
            texts = {k: np.char.decode(a, "utf-8", "replace") for k, a in names.items() if a.dtype.kind == "S"}
            self.names = names | texts
            used = {"format_version", "images", *(name for kind in kinds for name in (f"{kind}s", _ARRAYS[kind]))}
            self.unused = [name for name in arrays if name not in used]
        if repeated := [name for name, count in Counter(self.images).items() if count > 1]:
            raise InputError(f"{path}: `images` has {repeated[0]!r} twice. Keep one row.")

    def blocks(self) -> Iterator[tuple[slice, dict[PromptKind, NDArray[Any]]]]:
        """Yield the scores of one slice of the `images` after another."""
        count, step = len(self.images), max(_BLOCK // max(1, *map(len, self.names.values())), 1)
        readers = [self._row_blocks(_ARRAYS[kind], (count, len(names)), step) for kind, names in self.names.items()]
        for start, *arrays in zip(range(0, count, step), *readers, strict=True):
            yield slice(start, start + step), dict(zip(self.names, arrays, strict=True))
