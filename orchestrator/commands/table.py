"""`orch table`: writes one table of results, and nothing else."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator import events
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands.output import Destination
from orchestrator.report.pivot import Layout
from orchestrator.report.result_table import ResultTable
from orchestrator.runs.folder import Run
from tasks.atomic import StorageError

_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}


def write_table(runs: Sequence[Run], layout: Layout, destination: Destination) -> None:
    """Write the table. Its notes go to standard error, so that the output holds the table alone.

    A bare table has no mark that tells it from a user's file, and users edit tables. So the cache keeps the hash of
    what was written, and a file is replaced only while it still has that hash.
    """
    cache = Cache(cache_folder())

    def is_own(path: Path) -> bool:
        return bool(cache.read_note(_note_key(path.read_bytes())))

    form, table = destination.check(_FORMATS, (), "an unedited table", is_own), ResultTable(runs, layout)
    if form == "rich":
        text = table.text(styled=not destination.output and sys.stdout.isatty())
    else:
        text = {"latex": table.latex, "markdown": table.markdown, "csv": table.csv}[form]()
    destination.write(text)
    if destination.output:
        with suppress(StorageError):
            cache.write_note(_note_key(text.encode()), True)
    for note in table.notes:
        events.warn(note, kind="note")


def _note_key(content: bytes) -> str:
    return digest_of(["table", digest_bytes(content)])
