"""Runs sweeps: reads the sweep file, plans its cells, computes them on Ray with caching, and reports the results."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api import SweepError, load_run, make_table, predictions, run_sweep
    from orchestrator.labeller import Labeller
    from orchestrator.runs.files import Run
    from tasks.classifier import PrimitiveClassifier
    from tasks.errors import InputError
    from tasks.evaluation import evaluate

__version__ = "0.3.0"

__all__ = [
    "InputError",
    "Labeller",
    "PrimitiveClassifier",
    "Run",
    "SweepError",
    "evaluate",
    "load_run",
    "make_table",
    "predictions",
    "run_sweep",
]

_MODULES = {
    "InputError": "tasks.errors",
    "PrimitiveClassifier": "tasks.classifier",
    "Run": "orchestrator.runs.files",
    "evaluate": "tasks.evaluation",
    "Labeller": "orchestrator.labeller",
}


def __getattr__(name: str) -> object:
    """Import a public name when it is first used, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "orchestrator.api")), name)
