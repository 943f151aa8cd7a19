"""`orch table`: writes one table of results, and nothing else."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator import events
from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands.output import Destination
from orchestrator.report.formats.latex import TABULAR_MARK
from orchestrator.report.pivot import Layout
from orchestrator.report.result_table import ResultTable
from orchestrator.runs.folder import Run
from tasks.atomic import StorageError
from tasks.ownership import starts_like

_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}
_IS_TABULAR = starts_like(rb"\\begin\{tabular\}\{\w+\}" + TABULAR_MARK.encode())


def write_table(runs: Sequence[Run], layout: Layout, destination: Destination) -> None:
    """Write the table. Its notes go to standard error, so that the output holds the table alone.

    Only LaTeX has room for a mark that tells orch's table from a user's file. For the other formats, the cache keeps
    the hash of what was written, so that the same file may be replaced as long as nobody has edited it.
    """
    cache = Cache(cache_folder())

    def is_own(path: Path) -> bool:
        return _IS_TABULAR(path) or bool(cache.read_note(_note_key(path.read_bytes())))

    form, table = destination.check(_FORMATS, (), "a table", is_own), ResultTable(runs, layout)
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
