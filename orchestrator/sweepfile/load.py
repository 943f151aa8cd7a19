"""Loads a sweep file as a validated `Sweep`, or raises an error that says where the file is wrong."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.sweepfile.document import SweepDocument, apply_override, read_document
from orchestrator.sweepfile.schema import Sweep, Written
from tasks.errors import InputError, suggest
from tasks.spec import UnknownKeyError
from tasks.study.axis import Tuned

_MOST_PROBLEMS = 10
_EXPECTED = {
    "model_type": "expected keys and values",
    "dict_type": "expected names, each with its settings",
    "string_type": "expected a single text (in quotes, if it starts with a brace or a bracket)",
    "float_type": "expected a number",
    "float_parsing": "expected a number, such as 0.09",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "too_short": "expected at least one entry",
}


def read_sweep(path: Path, overrides: Sequence[str] = ()) -> SweepDocument:
    """Read a sweep file and apply `overrides`, such as `name=other`, without validating the result."""
    document = read_document(path)
    if not isinstance(document.data, dict):
        raise InputError(f"{path}: this is not a sweep. It needs the keys `models`, `datasets` and `experiments`.")
    for option in overrides:
        apply_override(document, option)
    return document


def load_sweep(path: Path, overrides: Sequence[str] = ()) -> Sweep:
    """Read and validate a sweep file, without opening any of the files that it names.

    Raises:
        InputError: With the line, the cause and the fix of each problem.
    """
    return validate(read_sweep(path, overrides), path.absolute().parent)


def validate(document: SweepDocument, folder: Path, code: Path | None = None) -> Sweep:
    """Validate a parsed sweep file and return it as a `Sweep`.

    Args:
        document: The parsed file.
        folder: The folder at which the sweep's relative paths start.
        code: The folder that holds the sweep's plug-ins, if that is not `folder`.

    Raises:
        InputError: With the line, the cause and the fix of each problem.
    """
    data = document.data | {"name": document.data.get("name") or document.path.stem}
    try:
        context: dict[str, Any] = {"folder": folder, "code": code or folder, "warnings": document.warnings}
        context["methods"] = list(defined) if isinstance(defined := data.get("methods"), dict) else []
        context["written"] = Written(document.path.name, document.text, document.overrides, folder)
        sweep = Sweep.model_validate(data, context=context)
    except ValidationError as error:
        problems = [_describe(document, details) for details in error.errors()[:_MOST_PROBLEMS]]
    else:
        checks = (_unknown_names, _bad_transfers, _bad_searches)
        problems = list(islice(chain(*(check(document, sweep) for check in checks)), _MOST_PROBLEMS))
        if not problems:
            return sweep
    raise InputError("\n".join(problems))


def _describe(document: SweepDocument, details: ErrorDetails) -> str:
    """Turn one of Pydantic's validation errors into a message that names the place in the file."""
    place, cause = details["loc"], details.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        place = (*place, cause.key)
    if cause is not None:
        message = str(cause)
    elif details["type"] == "missing":
        place, message = place[:-1], f"the key {place[-1]!r} is missing or has no value. Add it"
    else:
        expected = _EXPECTED.get(details["type"], details["msg"].replace("Input should", "this should"))
        message = f"{expected}, but found {repr(details['input'])[:80]}"
    return f"{document.where(place)}: {message.removesuffix('.')}."


def _unknown_names(document: SweepDocument, sweep: Sweep) -> Iterator[str]:
    """Yield a message for each model or dataset that an experiment names but the sweep does not define."""
    for name, experiment in sweep.experiments.items():
        for key in ("models", "datasets"):
            for given in getattr(experiment, key) or ():
                if given not in getattr(sweep, key):
                    where = document.where(("experiments", name, key))
                    yield f"{where}: {given!r} is not one of the sweep's {key}. {suggest(given, getattr(sweep, key))}"


def _bad_searches(document: SweepDocument, sweep: Sweep) -> Iterator[str]:
    """Yield a message for each range that neither gives its number of samples nor is drawn from by a search."""
    for name, experiment in sweep.experiments.items():
        for asked in (
            [] if experiment.search else [experiment.asked(), *map(experiment.asked_by, experiment.usable_methods())]
        ):
            for setting, values in asked.items():
                if any(isinstance(value, Tuned) and not value.tune for value in values or ()):
                    where = document.where(("experiments", name, setting))
                    yield f"{where}: the range of {setting} needs `samples`, unless the experiment has a `search`."


def _bad_transfers(document: SweepDocument, sweep: Sweep) -> Iterator[str]:
    """Yield a message for each dataset whose `train_from` names one that cannot supply its training images."""
    for name, tested in sweep.datasets.items():
        if (other := tested.train_from) is None:
            continue
        where, fitted = document.where(("datasets", name, "train_from")), sweep.datasets.get(other)
        if other == name:
            yield f"{where}: a dataset trains on itself without this key. Name another, or delete it."
        elif fitted is None:
            yield f"{where}: {other!r} is not one of the sweep's datasets. {suggest(other, sweep.datasets)}"
        elif fitted.train_from:
            yield f"{where}: {other!r} has a `train_from` of its own. Name the dataset that has the training images."
        elif fitted.split_seeds and tested.split_seeds and set(fitted.split_seeds) != set(tested.split_seeds):
            yield f"{where}: {other!r} lists other seeds. Give both the same list, or give only one of them a list."
