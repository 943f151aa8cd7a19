"""Reading embeddings that were saved with torch or safetensors, as the arrays that an `.npz` file would hold."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.checkpoints.torch_file import Ignored, StoredTensor, UnreadableError, read_saved
from tasks.errors import InputError, first_line
from tasks.study.features import layer_number

SUFFIXES = (".t7", ".pt", ".pth", ".safetensors")

_OTHER_NAMES = {
    "images": ("files", "filenames", "file_names", "paths", "image_paths", "image_ids", "names", "ids"),
    "image_embeddings": ("features", "embeddings", "image_features", "feats"),
    "texts": ("prompts",),
    "text_embeddings": ("text_features",),
}
_SETTINGS = ("format_version", "geometry", "curvature", "zero_shot", "model_key")
_MAY_BE_ROW_NUMBERS = ("ids", "image_ids", "names")


def read_tensor_file(path: Path) -> dict[str, NDArray[Any]]:
    """Return a file's arrays, under the names that they have in an `.npz` file. No code of the file is run.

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
