"""Renders the report for a terminal, with Rich."""

import re
import sys

import rich.table
from rich import box
from rich.cells import cell_len
from rich.text import Text

from orchestrator.escaping import inert, plain_console
from orchestrator.report.document import Column, Document, Entry, Table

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
                columns = (map(str, (each.header, *each.cells)) for each in _drawn(table, document.intervals).columns)
                widths = [1 + max(map(cell_len, "\n".join(cells).split("\n"))) for cells in columns]
                for piece in table.pieces(console.width + 1, widths):
                    console.print(heading, _drawn(piece, document.intervals))
            notes = [*(f"{_SIGNS[mark]:>2} {meaning}" for mark, meaning in section.legend().items()), *section.notes]
            for note in notes:
                indented(note, 0 if section.tables else 2, "dim")
        if document.closing:
            console.print(document.closing, style="dim")
    return re.sub(r"(?m) +$", "", captured.get())


def table_text(table: Table, *, intervals: bool, styled: bool) -> str:
    """Return one table alone, as wide as it needs to be. With `styled`, the best entries are in bold."""
    console = plain_console(width=sys.maxsize, styled=styled)
    with console.capture() as captured:
        console.print(_drawn(table, intervals))
    return re.sub(r"(?m) +$", "", captured.get())


def _drawn(table: Table, intervals: bool) -> rich.table.Table:
    """Return a Rich table, which wraps its labels if it must and never its numbers.

    Rich has no heading that spans columns, so a group's stands over the first of them.
    """
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False, header_style="none", border_style="dim")
    for before, column, is_text in zip([Column(""), *table.columns], table.columns, table.texts(), strict=False):
        heading = inert(column.name).replace(" (", "\n(", 1) if column.group else inert(column.name)
        if column.group not in ("", before.group):
            heading = f"{inert(column.group)}\n{heading}"
        drawn.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in zip(*(_texts(cells, intervals) for cells in zip(*table.shown_rows(), strict=True)), strict=True):
        drawn.add_row(*row)
    return drawn


def _texts(cells: tuple[str | Entry, ...], intervals: bool) -> list[Text]:
    """Return a column's cells, with any interval under its number. Marks are padded, so that the digits line up."""
    entries = [cell for cell in cells if isinstance(cell, Entry)]
    if not entries:
        return [Text(inert(str(cell))) for cell in cells]
    signs = max(len(_SIGNS[entry.mark]) for entry in entries)
    return [
        Text.assemble(
            (entry.text, _STYLES.get(entry.mark) or _WORDS.get(entry.text, "")),
            _SIGNS[entry.mark].ljust(signs),
            (f"\n{entry.interval}" if intervals and entry.interval else "", "dim"),
        )
        for entry in entries
    ]
