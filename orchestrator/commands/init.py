"""`orch init`: writes the bundled sweeps, and cluster files if asked, for someone who has no checkout."""

import os
import re
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import bundled, events
from tasks.atomic import require_writable, write_file

_MOUNTS = """# Each host gets orch's libraries. A job brings orch itself.
file_mounts:
  ~/orch/setup: cluster-setup
  ~/orch/requirements.txt: cluster-requirements.txt
"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    cluster: Annotated[bool, typer.Option("--cluster", help="Also write the files that `ray up` needs.")] = False,
) -> None:
    folder = folder.expanduser()
    require_writable(folder, "the folder")
    files = {}
    for path in sorted(bundled.FOLDER.glob("*.yaml")):
        text = path.read_text(encoding="utf-8")
        if not path.name.startswith("cluster"):
            files[f"sweeps/{path.name}"] = text if cluster else re.sub(r"(?m)^cluster:.*\n", "", text)
        elif cluster:
            text = re.sub(r"(?m)^# The project is copied.*\n(.+\n)+", _MOUNTS, text)
            files[path.name] = text.replace("~/orch/src", "-r ~/orch/requirements.txt")
    if cluster:
        needed = [line for line in metadata.requires("orch-czsl") or () if "extra ==" not in line]
        files["cluster-requirements.txt"] = "".join(f"{line}\n" for line in needed)
        for path in sorted(bundled.FOLDER.glob("setup/*.sh")):
            files[f"cluster-setup/{path.name}"] = path.read_text(encoding="utf-8")
    for name, text in files.items():
        if os.path.lexists(folder / name):
            events.note(f"Kept {folder / name}, which exists")
        else:
            write_file(folder / name, text.encode())
            events.note(f"Wrote {folder / name}")
    events.note("In that folder, try: orch sweep sweeps/demo.yaml && orch report")
