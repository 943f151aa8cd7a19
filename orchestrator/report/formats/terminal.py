"""Renders the report for a terminal, with Rich."""

import re
import sys
from itertools import groupby

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from orchestrator.escaping import inert, plain_console
from orchestrator.report.document import Document, Entry, Table

_SIGNS = {"overall": "**", "best": "*", "tied": "~", "differs": "!", "highest": "^", "": ""}
_STYLES = {"overall": "bold green", "best": "bold", "highest": "bold", "tied": "underline", "differs": "yellow"}
_WORDS = {"failed": "red", "warning": "yellow", "pending": "dim", "-": "dim"}


def terminal_text(document: Document, *, styled: bool) -> str:
    """Return the document in the terminal's width. With `styled`, it has colours if standard output can show them.

    A full one has its summaries last, so that they are on screen when it stops scrolling.
    """
    console = plain_console(styled=None if styled else False)

    def indented(text: str, depth: int, style: str = "") -> None:
        for place, line in enumerate(Text(inert(text), style).wrap(console, max(console.width - depth - 2, 1))):
            console.print(Text(" " * (depth + 2 if place else depth)) + line)

    with console.capture() as captured:
        console.print(Text.assemble((inert(document.title), "bold"), f": {document.status}"))
        for section in sorted(document.sections, key=lambda section: section.summary and not document.closing):
            if section.points:
                console.print(f"\n{inert(section.title)}", style="bold")
            for text, details in section.points:
                indented(text, 2, _WORDS.get(text.partition(":")[0], ""))
                for detail in details:
                    indented(detail, 4)
            for table in section.tables:
                heading = Text.assemble("\n", (inert(table.title), "bold"), table.about and f" ({inert(table.about)})")
                widths = [(column.width or 0) + 1 for column in _drawn(table, document.intervals).columns]
                for piece in table.pieces(console.width + 1, widths):
                    console.print(heading, _drawn(piece, document.intervals))
            notes = [*(f"{_SIGNS[mark]:>2} {meaning}" for mark, meaning in section.legend().items()), *section.notes]
            if section.tables and notes:
                console.print()
            for note in notes:
                indented(note, 0 if section.tables else 2, "dim")
        if document.closing:
            console.print(document.closing, style="dim")
    return re.sub(r"(?m) +$", "", captured.get())


def table_text(table: Table, *, intervals: bool, styled: bool) -> str:
    """Return one table alone, as wide as it needs to be. With `styled`, the best entries are in bold."""
    console: Console = plain_console(width=sys.maxsize, styled=styled)
    with console.capture() as captured:
        console.print(_drawn(table, intervals))
    return re.sub(r"(?m) +$", "", captured.get())


def _drawn(table: Table, intervals: bool) -> rich.table.Table:
    """Return a Rich table. Rich has no heading that spans columns, so a group's stands over the first of them."""
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False, header_style="none", border_style="dim")
    contents = [_padded(cells, intervals) for cells in zip(*table.shown_rows(), strict=True)]
    described = zip(table.columns, table.texts(), contents, strict=True)
    for group, members in groupby(described, lambda each: each[0].group):
        for place, (column, is_text, cells) in enumerate(members):
            lines = [inert(column.name)] if place or not group else [inert(group), inert(column.name)]
            lines[-1:] = re.split(r" (?=\()", lines[-1], maxsplit=1) if group else lines[-1:]
            width = max(*map(cell_len, lines), *(cell.cell_len for cell in cells))
            drawn.add_column("\n".join(lines), width=width, justify="left" if is_text else "right", overflow="fold")
            drawn.columns[-1].no_wrap = not is_text
    for row in zip(*contents, strict=True):
        drawn.add_row(*row)
    return drawn


def _padded(cells: tuple[str | Entry, ...], intervals: bool) -> list[Text]:
    """Return a column's cells. Marks and intervals are padded to equal widths, so that the last digits line up."""
    entries = [cell for cell in cells if isinstance(cell, Entry)]
    if not entries:
        return [Text(inert(str(cell))) for cell in cells]
    signs = max(len(_SIGNS[entry.mark]) for entry in entries)
    room = max(len(entry.interval) + 1 for entry in entries) if intervals and any(e.interval for e in entries) else 0
    return [
        Text.assemble(
            (entry.text, _STYLES.get(entry.mark) or _WORDS.get(entry.text, "")),
            _SIGNS[entry.mark].ljust(signs),
            (entry.interval.rjust(room) if room else "", "dim"),
        )
        for entry in entries
    ]
