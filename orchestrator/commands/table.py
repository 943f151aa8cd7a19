"""`orch table`: writes one table of results, and nothing else."""

import sys
from collections.abc import Sequence

from orchestrator import events
from orchestrator.commands.output import Destination
from orchestrator.report.layout import Layout
from orchestrator.report.result_table import ResultTable
from orchestrator.runs.folder import Run

_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}


def write_table(runs: Sequence[Run], layout: Layout, destination: Destination) -> None:
    """Write the table. Its notes go to standard error, so that the output holds the table alone."""
    form, table = destination.check(_FORMATS, filter(None, [layout.published])), ResultTable(runs, layout)
    if form == "rich":
        text = table.text(styled=not destination.output and sys.stdout.isatty())
    else:
        text = {"latex": table.latex, "markdown": table.markdown, "csv": table.csv}[form]()
    destination.write(text)
    for note in table.notes:
        events.warn(note, kind="note")
