"""Describes the software and the machine that a run uses, for `run.json`."""

import platform
from importlib import metadata
from typing import Any

from orchestrator import __version__
from tasks.hardware.cores import usable_cores
from tasks.study.versions import EMBEDDING_VERSION, SHARED_FORMULA_VERSION

_PACKAGES = (
    "torch",
    "torchvision",
    "ray",
    "transformers",
    "open_clip_torch",
    "timm",
    "geoopt",
    "numpy",
    "pillow",
    "polars",
)


def versions() -> dict[str, Any]:
    """Return the versions of orch, its formulas, Python and the libraries that affect results, importing none."""
    found: dict[str, Any] = {"orch": __version__, "formulas": SHARED_FORMULA_VERSION, "embedding": EMBEDDING_VERSION}
    found["python"] = platform.python_version()
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def driver_hardware() -> dict[str, Any]:
    """Return the platform and the core count of the machine that runs the driver."""
    return {"platform": platform.platform(), "cpus": usable_cores()}
