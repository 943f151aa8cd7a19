"""Bringing what an earlier release stored into today's form, as it is read. No other module knows of those releases.

Nothing on disk is changed. Two commits were released as 0.1.0: 590359f, and then cbf0118. Cached embeddings and `.npz`
files have not changed since.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from tasks.study.axes import AXES
from tasks.study.choices import OUTPUT
from tasks.study.methods import GIVEN, METHODS
from tasks.study.settings import Settings


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` with every key that it has today."""
    for entry in record["data"]:
        for split in (entry, *entry.get("splits", {}).values()):
            split.setdefault("drawn_pairs", 0)  # its intervals were over the images alone
            split.setdefault("lacking_attr", 0)
    for model in record["sweep"]["models"].values():
        if "preprocess" in model:
            model["preprocess"].setdefault("as_stored", True)  # 590359f took all pixels as stored
    record["sweep"] = {"description": "", "methods": {}} | record["sweep"]
    # An axis that a run does not know was switched off.
    record["cells"] = [
        Settings(**{name: cell[name] for name in AXES if name in cell}).columns(cell["task"]) | cell
        for cell in record["cells"]
    ]
    return {"inputs": []} | record


def upgraded_origins(origins: Mapping[str, list[str]], cells: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return the origin of each result of a run. Up to 0.2.0, the results of a cell had one origin, under its id.

    A user's method could then change the points of the other methods in its cell, so such cells get no origin.
    """
    upgraded = dict(origins)
    shared = {cell["cell"] for cell in cells if not set(cell["methods"]) <= {*METHODS, GIVEN}}
    for cell in (cell for cell in cells if cell["cell"] in origins.keys() - shared):
        for method, world in product(cell["methods"] or [None], cell["worlds"] or [None]):
            key = [cell["experiment"], cell["cell"], cell["task"], method, world]
            upgraded[json.dumps(key)] = origins[cell["cell"]]
    return upgraded


def is_earlier_origin_current(origin: str, vectors: str, dependencies: Sequence[str]) -> bool:
    """Return whether the origin of a cell of 0.2.0 or before still holds: a hash of its vectors, then its formulas."""
    same_numbers = ("metric seen_field", "metric mean_group_acc", "metric isolated", f"method {GIVEN},")
    return origin.startswith(vectors) and all(each in origin or each.startswith(same_numbers) for each in dependencies)


def switched_off_axes(columns: Collection[str]) -> dict[str, str]:
    """Return the axes that a run's table has no column for, with the value that its fitted cells had."""
    return {name: axis.off for name, axis in AXES.items() if axis.off and name not in columns}


def upgraded_fit(about: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a fitted file with every key that it has today."""
    geometry = about["geometry"]
    geometry.setdefault("native", [geometry["name"], geometry["curvature"]])  # no method of 590359f reads it
    if "parts" not in about and "encoder" in about:
        about["encoder"]["is_hashed_in_part"] = True
    return {"parts": {OUTPUT: about["width"]}, "calibration": None, "calibrated": False, "typical": {}} | about


def identity_as_fitted(encoder: Mapping[str, Any], identity: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """Return a model's `identity` as it was computed for the `encoder` entry of a fitted file.

    590359f identified a plug-in by all its `options` that name no file, and by fewer files, which `revision` lists.
    """
    if not encoder.get("is_hashed_in_part") or ":" not in encoder["spec"]["encoder"]:
        return identity
    listed, files = Counter(encoder["revision"].split(", ")), {}
    for name, digest in reversed(identity["files"].items()):  # of equal files, the later ones were hashed
        if name.startswith(("code/", "options/")) and listed[words := f"{Path(name).name} sha256:{digest}"]:
            listed[words] -= 1
            files[name] = digest
    return {"files": files, "options": {name: value for name, value in options.items() if not isinstance(value, Path)}}
