"""The files that a job takes to a cluster's head: orch's code, the request, the sweep file and its plug-ins."""

import json
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import orchestrator
import tasks
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.ray_options import environment_with
from orchestrator.request import Request
from orchestrator.sweepfile.schema import Sweep
from tasks.errors import InputError
from tasks.plugins import code_folders
from tasks.textfile import read_text

REQUEST_FILE = "request.json"
# The user's files go in a subfolder. The bundle's top folder is on every worker's import path, where a user's
# tasks.py would shadow orch's `tasks` package.
SWEEP_FOLDER = "sweep"

_MOST_CODE_BYTES = 20 << 20


def preview(request: Request) -> Sweep:
    """Validate a request's sweep on this machine. Variables that only the head has are given stand-in values."""
    path = Path(request.subject).expanduser()
    names = re.findall(r"\$\{(\w+)\}", "\n".join([read_text(path), *request.overrides]))
    with environment_with({name: f"/{name}" for name in names if not os.environ.get(name)}):
        return request.load_sweep()


def write_bundle(folder: Path, request: Request, job_id: str, sweep: Sweep | None) -> str:
    """Fill a job's working folder, and return a hash that is equal for jobs with the same request and files."""
    for package in (orchestrator, tasks):
        shutil.copytree(package.__path__[0], folder / package.__name__, ignore=shutil.ignore_patterns("__pycache__"))
    home = None
    if sweep is not None:
        home, path = sweep.written.folder, Path(request.subject).expanduser()
        (folder / SWEEP_FOLDER).mkdir()
        shutil.copyfile(path, folder / SWEEP_FOLDER / path.name)
        if sweep.has_plugins():
            _copy_code(sweep.code_folder, folder / SWEEP_FOLDER)
    described = {"id": job_id, "request": asdict(request), "home": home and str(home)}
    files = [digest_bytes(path.read_bytes()) for path in sorted(folder.rglob("*")) if path.is_file()]
    (folder / REQUEST_FILE).write_text(json.dumps(described))
    return digest_of([described | {"id": None}, files])[:16]


def _copy_code(source: Path, target: Path) -> None:
    """Copy every Python file in `source` that a plug-in could import.

    Finding out which files are really used would take libraries that this machine may lack.
    """
    size = 0
    for place in code_folders(source):
        relative = place.relative_to(source)
        for file in filter(Path.is_file, place.glob("*.py")):
            if (size := size + file.stat().st_size) > _MOST_CODE_BYTES:
                raise InputError(
                    f"{source} holds over {_MOST_CODE_BYTES:,} bytes of Python. Give the sweep a folder of its own."
                )
            (target / relative).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / relative / file.name)
