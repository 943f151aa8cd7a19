"""The safetensors file that stores a `FittedModel`. `docs/results.md` describes the format."""

import json
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from tasks.errors import InputError, first_line
from tasks.fitting.joining import Joining
from tasks.fitting.point_map import PointMap
from tasks.fitting.whitening import Whitening
from tasks.migration import upgraded_fit
from tasks.model.fitted_model import FittedModel
from tasks.study.methods import METHODS
from tasks.textfile import require_file

# A file gets the lowest version that can hold it: 2 for a fit on inner layers, and 3 for one that falls back on text.
FORMAT_VERSIONS = ("1", "2", "3")
_VERSION, _HEADER, _METHOD = "orch.format_version", "orch.fitted", "method."


def fitted_bytes(model: FittedModel) -> bytes:
    """Return the content of a model's file.

    Raises:
        InputError: If the model's method cannot be saved.
    """
    require_savable(model.about["method"])
    point_map, native = model.point_map, model.native_map
    tensors = {_METHOD + name: tensor for name, tensor in model.method.tensors().items()}
    tensors |= {"seen": model.seen, "candidates": model.candidates}
    if whitening := point_map.whitening:
        tensors |= {"whitening.mean": whitening.mean, "whitening.matrix": whitening.matrix}
    if joining := point_map.joining:
        tensors |= {"joining.mean": joining.mean, "joining.scales": joining.scales}
    geometry = {
        "name": point_map.name,
        "curvature": point_map.curvature,
        "scale": point_map.scale,
        "native": [native.name, native.curvature],
    }
    version = "3" if _METHOD + "trained" in tensors else "2" if model.about["settings"].get("features") else "1"
    metadata = {_VERSION: version, _HEADER: json.dumps({**model.about, "geometry": geometry})}
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata)


def load_fitted(path: Path) -> FittedModel:
    """Load a model from its file. Loading never runs code from the file.

    Raises:
        InputError: If the file is missing, damaged, or in another format.
    """
    require_file(path, "the fitted model")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
        if (version := metadata[_VERSION]) not in FORMAT_VERSIONS:
            raise InputError(
                f"{path}: it has format version {version}, and this orch reads up to {FORMAT_VERSIONS[-1]}. Upgrade "
                "orch, or run `orch fit` again."
            )
        return _model_of(upgraded_fit(json.loads(metadata[_HEADER])), tensors)
    except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: this is no file of `orch fit`, or it is damaged ({first_line(error)}).") from None


def _model_of(about: dict[str, Any], tensors: dict[str, Tensor]) -> FittedModel:
    """Build a model from a fitted file's metadata and tensors."""
    geometry = about.pop("geometry")
    point_map = PointMap(geometry["name"], geometry["curvature"], geometry["scale"])
    native_map = PointMap(*geometry["native"])
    if "whitening.mean" in tensors:
        whitening = Whitening(point_map.geometry, tensors["whitening.mean"], tensors["whitening.matrix"])
        point_map = replace(point_map, whitening=whitening)
    if "joining.mean" in tensors:
        joining = Joining(list(about["parts"].values()), tensors["joining.mean"], tensors["joining.scales"])
        point_map = replace(point_map, joining=joining)
    of_method = {name.removeprefix(_METHOD): tensor for name, tensor in tensors.items() if name.startswith(_METHOD)}
    method = resolve_name(METHODS[about["method"]].code).from_tensors(
        point_map.geometry, native_map.geometry, of_method
    )
    fitted = FittedModel(about, point_map, native_map, method, tensors["seen"], tensors["candidates"])
    fitted.guesses(np.ones((1, about["width"]), np.float32), 1)  # raises if the parts do not fit together
    return fitted


def require_savable(method: str) -> None:
    """Raise an `InputError` for a plug-in, whose fit is more than a set of tensors."""
    if method not in METHODS:
        raise InputError(f"the method {method} cannot be saved. These can: {', '.join(METHODS)}.")
