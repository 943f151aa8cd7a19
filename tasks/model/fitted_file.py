"""The safetensors file that stores a `FittedModel`. `docs/results.md` describes the format."""

import json
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from tasks.datasets.labels import PairGrid
from tasks.errors import InputError, first_line
from tasks.fitting.points import Joining, PointMap, Whitening
from tasks.methods.base import Method
from tasks.methods.plugin import PluginMethod
from tasks.migration import upgraded_fit
from tasks.model.fitted_model import FittedModel, Vectors
from tasks.model.probabilities import Familiarity
from tasks.plugins import Code, as_reference, installed
from tasks.study.methods import METHODS
from tasks.textfile import require_file

# A file gets the lowest version that can hold it: 2 for a fit on inner layers, 3 for one that falls back on text, 4 for
# a user's own method, and 5 for a method with log priors.
FORMAT_VERSIONS = ("1", "2", "3", "4", "5")
_VERSION, _HEADER, _METHOD, _FAMILIARITY = "orch.format_version", "orch.fitted", "method.", "familiarity."

# A function that returns the folder of a user's method, given the entry `plugin` of a fitted file; or None.
PluginFolder = Callable[[Mapping[str, Any]], Path | None]


def fitted_bytes(model: FittedModel) -> bytes:
    """Return the content of a model's file.

    Raises:
        InputError: If the model's method cannot be saved.
    """
    if (name := model.about["method"]) not in METHODS and "plugin" not in model.about:
        raise InputError(f"the method {name} cannot be saved from here. `orch fit` saves a method of your own.")
    point_map, native = model.point_map, model.native_map
    tensors = {_METHOD + name: tensor for name, tensor in model.method.tensors().items()}
    tensors |= {"seen": model.seen, "candidates": model.candidates}
    if whitening := point_map.whitening:
        tensors |= {"whitening.mean": whitening.mean, "whitening.matrix": whitening.matrix}
    if joining := point_map.joining:
        tensors |= {"joining.mean": joining.mean, "joining.scales": joining.scales}
    if familiarity := model.familiarity:
        tensors |= {_FAMILIARITY + name: tensor for name, tensor in familiarity._asdict().items()}
    geometry = {
        "name": point_map.name,
        "curvature": point_map.curvature,
        "scale": point_map.scale,
        "native": [native.name, native.curvature],
    }
    needs = {
        "4": "plugin" in model.about,
        "5": _METHOD + "priors" in tensors,
        "3": _METHOD + "trained" in tensors,
        "2": model.about["settings"].get("features"),
    }
    metadata = {
        _VERSION: next((version for version, is_needed in needs.items() if is_needed), "1"),
        _HEADER: json.dumps({**model.about, "geometry": geometry}),
    }
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata)


def load_fitted(path: Path, folder_of: PluginFolder = lambda plugin: None) -> FittedModel:
    """Load a model from its file. No code is run but that of a user's method, in the folder that `folder_of` gives.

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
        about = upgraded_fit(json.loads(metadata[_HEADER]))
        code = _own_code(path, about["plugin"], folder_of(about["plugin"])) if "plugin" in about else None
        with ExitStack() as stack:
            stack.enter_context(installed([code] if code else []))
            model = _model_of(about, tensors)
            weakref.finalize(model.method, stack.pop_all().close)  # a user's method may import its modules later
        return model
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
    if plugin := about.get("plugin"):
        method = _own_method(plugin, point_map, of_method, PairGrid(*tensors["seen"].shape))
    else:
        kind = resolve_name(METHODS[about["method"]].code)
        method = kind.from_tensors(point_map.geometry, native_map.geometry, of_method)
    familiar = [tensors[name] for field in Familiarity._fields if (name := _FAMILIARITY + field) in tensors]
    familiarity = Familiarity(*familiar) if familiar else None
    fitted = FittedModel(about, point_map, native_map, method, tensors["seen"], tensors["candidates"], familiarity)
    fitted.guesses(np.ones((1, about["width"]), np.float32), 1)  # raises if the parts do not fit together
    return fitted


def require_restorable(model: FittedModel, vectors: Vectors) -> None:
    """Raise an `InputError` unless a user's method gives some vectors the same scores once it is restored."""
    plugin = model.about["plugin"]
    advice = f"{plugin['reference']}: `load_state_dict` must restore all that `fit` learnt from what `state_dict` gives"
    saved = {name: tensor.clone() for name, tensor in model.method.tensors().items()}
    try:
        restored = replace(model, method=_own_method(plugin, model.point_map, saved, model.grid)).guesses(vectors, 3)
    except Exception as error:  # a user's class may raise anything
        raise InputError(f"{advice}, but there was an error: {error!r}") from error
    before, after = ([guess.score for row in rows for guess in row] for rows in (model.guesses(vectors, 3), restored))
    if len(before) != len(after) or not np.allclose(before, after):
        raise InputError(f"{advice}, but the scores differ afterwards.")


def _own_method(plugin: Mapping[str, Any], point_map: PointMap, tensors: dict[str, Tensor], grid: PairGrid) -> Method:
    instance = resolve_name(plugin["reference"])(**plugin["options"])
    instance.load_state_dict(tensors)
    return PluginMethod(point_map.geometry, instance, grid)


def _own_code(path: Path, plugin: Mapping[str, Any], folder: Path | None) -> Code:
    """Return the code of a fitted file's method. A file must not choose what runs, so that has to be in `folder`."""
    if as_reference(reference := str(plugin["reference"])) != reference:
        raise ValueError("it names no class")
    if folder is None:
        raise InputError(
            f"{path} needs the plug-in {reference}. If you trust that code, name its folder with --plugins."
        )
    module, files = reference.partition(":")[0].replace(".", "/"), {}
    if not (mains := {f"{module}.py", f"{module}/__init__.py"} & {*plugin["files"]}):
        raise ValueError("it does not list its method's code")
    for name in plugin["files"]:
        places = [folder] if name in mains else [folder, *map(Path, sys.path)]  # a base class may be a library's
        found = (place / name for place in places if re.fullmatch(r"([\w-]+/)*[\w-]+\.py", name))
        if (file := next(filter(Path.is_file, found), None)) is None:
            raise InputError(f"{path} needs {name} of the plug-in {reference}. Name its folder with --plugins.")
        files[name] = file.read_bytes()
    if (code := Code(reference, files)).digest != plugin["digest"]:
        raise InputError(
            f"{path} was fitted with other code of {reference} than is in {folder}. Restore it, or fit again."
        )
    return code
