"""Describe what users' programs rely on: commands, flags, Python names, sweep keys and cell ids."""

import inspect
import json
import subprocess
import sys
import typing

import typer.main
from pydantic import BaseModel

import orchestrator
from orchestrator import cli
from orchestrator.sweepfile.schema import Sweep
from tasks.datasets.formats import FORMATS
from tasks.encoders.kinds import ENCODERS
from tasks.encoders.plugin import PluginSpec


def commands(command=None, name="orch"):
    """Map each command to its flags, and to its positional arguments by place, with their defaults."""
    command = command or typer.main.get_command(getattr(cli, "app", None) or cli.make_app())
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    found = {name: {}}
    for parameter in command.params:
        spellings = [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
        found[name] |= dict.fromkeys(spellings, "required" if parameter.required else str(parameter.default))
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def python_names():
    """Map each exported name, and each public method of one, to its parameters with their places and defaults."""
    found = {}
    for name in orchestrator.__all__:
        value = getattr(orchestrator, name)
        members = {f"{name}.{key}": member for key, member in _members(value).items() if not key.startswith("_")}
        for path, member in {name: value, **members}.items():
            member = member.__func__ if isinstance(member, classmethod) else member
            if member is orchestrator.InputError:
                found[path] = {}
            elif callable(member):
                found[path] = dict(map(_parameter, enumerate(inspect.signature(member).parameters.values())))
    return found


def _members(value):
    """Return what a class defines or inherits, leaving out what comes from Python's own classes."""
    bases = [base for base in getattr(value, "__mro__", ())[::-1] if base.__module__ != "builtins"]
    return {key: member for base in bases for key, member in vars(base).items()}


def _parameter(numbered):
    place, parameter = numbered
    how = "by name" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f"place {place}"
    return parameter.name, f"{how}, {'required' if parameter.default is parameter.empty else repr(parameter.default)}"


def sweep_keys():
    """List every key of a sweep file, as a dotted path."""
    kinds = {f"encoder {name}": kind for name, kind in (ENCODERS | {"module:Class": PluginSpec}).items()}
    kinds |= {f"format {name}": kind for name, kind in FORMATS.items()}
    return sorted({key for name, kind in (kinds | {"sweep": Sweep}).items() for key in _keys(name, kind)})


def _keys(path, annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{path}.{name}"
            yield from _keys(f"{path}.{name}", field.annotation)
    for inner in typing.get_args(annotation):
        yield from _keys(path, inner)


def planned_cells(sweep):
    """Return the cells of a dry run, as `--json` prints them."""
    script = "from orchestrator.cli import main; main()"
    command = [sys.executable, "-c", script, "sweep", str(sweep), "--dry-run", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["cells"]


def cell_ids(sweep):
    """Map each experiment of a sweep to the ids of its cells, in order and separated by spaces."""
    found = {}
    for cell in planned_cells(sweep):
        found.setdefault(cell["experiment"], []).append(cell["cell"])
    return {experiment: " ".join(ids) for experiment, ids in found.items()}
