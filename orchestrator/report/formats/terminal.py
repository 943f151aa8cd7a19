"""Prints the report in a terminal, with its tables arranged to fit the width."""

import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product

import rich.table
from rich import box
from rich.align import Align
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from orchestrator.escaping import inert
from orchestrator.planning.wording import aligned_words
from orchestrator.report.document import CLEARLY, LEGEND, Document, Entry, Section, Table

_SIGNS = {"overall": "**", "best": "*", "tied": "~", "differs": "!", "": ""}
_STYLES = {"overall": "bold green", "best": "bold", "tied": "underline", "differs": "yellow"}
_WORDS = {"failed": "red", "warning": "yellow", "pending": "dim", "-": "dim"}


def print_document(console: Console, document: Document) -> None:
    """Print the document. A full one has its summaries last, so that they are on screen when it stops scrolling."""
    console.print(Text.assemble((inert(document.title), "bold"), f": {document.status}"))
    for section in sorted(document.sections, key=lambda section: section.summary and not document.closing):
        _print_section(console, section, intervals=document.intervals)
    if document.closing:
        console.print(document.closing, style="dim")


def table_text(table: Table, *, intervals: bool, styled: bool) -> str:
    """Return one table alone, as wide as it needs to be. With `styled`, the best entries are in bold."""
    file = io.StringIO()
    console = Console(file=file, force_terminal=styled, force_jupyter=False, markup=False, emoji=False, highlight=False)
    table = table if intervals else _without_intervals(table)
    _print_unwrapped(console, _piece(table, range(len(table.columns)), stacked=False, shorten=False)[1])
    return file.getvalue()


def _print_section(console: Console, section: Section, *, intervals: bool) -> None:
    def indented(text: str, depth: int, style: str = "") -> None:
        for place, line in enumerate(Text(inert(text), style).wrap(console, max(console.width - depth - 2, 1))):
            line.rstrip()
            console.print(Text(" " * (depth + 2 if place else depth)) + line, soft_wrap=True)

    if section.points or (section.summary and section.tables):
        console.print(f"\n{inert(section.title)}", style="bold")
    for point in section.points:
        indented(point.text, 2, _WORDS.get(point.text.partition(":")[0], ""))
        for detail in point.details:
            indented(detail, 4)
    for table in section.tables:
        for subject, piece in _fitted(table if intervals else _without_intervals(table), console):
            title = inert(f"{table.title}: {subject}" if subject else table.title)
            console.print(Text.assemble("\n", (title, "bold"), f" ({inert(table.about)})" if table.about else ""))
            _print_unwrapped(console, piece)
    legend = [f"{_SIGNS[mark]:>2} {LEGEND[mark]}" for mark in section.marks()]
    if section.tables and (legend or section.notes):
        console.print()
    for note in [*legend, *([CLEARLY] if legend else []), *section.notes]:
        indented(note, 0 if section.tables else 2, "dim")


def _without_intervals(table: Table) -> Table:
    return replace(table, rows=[(labels, [replace(e, interval="") for e in entries]) for labels, entries in table.rows])


def _unbounded(console: Console) -> ConsoleOptions:
    return console.options.update_width(sys.maxsize)


def _print_unwrapped(console: Console, table: rich.table.Table) -> None:
    """Print a table without spaces at the ends of its lines, and whole even if it is wider than the console."""
    for segments in console.render_lines(table, _unbounded(console), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _fitted(
    table: Table, console: Console, places: Sequence[int] | None = None
) -> Iterator[tuple[str, rich.table.Table]]:
    """Split a table's columns into pieces that fit the console, and yield each with any name that its columns share.

    A piece holds as many of the table's parts (see `Column`) as there is room for. If even one part is too wide, it is
    halved. `places` lists the indices of the columns to lay out, by default all.
    """
    places = range(len(table.columns)) if places is None else places
    parts = list(dict.fromkeys(table.columns[place].part for place in places))
    for count, stacked in product(range(len(parts), 0, -1), (False, True)):
        chosen = [place for place in places if table.columns[place].part in parts[:count]]
        subject, piece = _piece(table, chosen, stacked=stacked)
        if fits := console.measure(piece, options=_unbounded(console)).maximum <= console.width:
            break
    if not fits and subject and (half := len(chosen) // 2):
        yield from _fitted(table, console, chosen[:half])
        yield from _fitted(table, console, chosen[half:])
    else:
        yield subject, piece
    if rest := [place for place in places if place not in chosen]:
        yield from _fitted(table, console, rest)


def _piece(table: Table, places: Sequence[int], *, stacked: bool, shorten: bool = True) -> tuple[str, rich.table.Table]:
    """Lay out the columns with the indices `places`. Return the name that they all share, if any, and the Rich table.

    With `stacked`, each model's name gets a line of its own above its rows, which saves width. With `shorten`, only
    the first label column has a heading, and a name that all columns share is not printed above each.
    """
    columns = [table.columns[place] for place in places]
    has_groups = any(column.group for column in columns)
    subject = columns[0].name if shorten and has_groups and len({column.name for column in columns}) == 1 else ""
    labels = [list(map(inert, words)) for words in table.labels()]
    shorten, stacked = shorten and not table.is_headed, stacked and not table.is_headed
    if stacked and table.is_ranking:  # its rows are not grouped by model, so only the padding can be saved
        labels = [[" ".join(filter(None, words))] for words in labels]
    stacked = stacked and len(labels[0]) > 1

    starts = aligned_words([words[1:] if stacked else words for words in labels])
    heading = table.headings[0]
    if not shorten:
        heading, *starts = aligned_words([list(map(inert, table.headings)), *labels])
    lines: list[tuple[str, int | None]] = []  # each line's label, and the number of its row if it has entries
    for row, (words, start) in enumerate(zip(labels, starts, strict=True)):
        if stacked and words[0]:
            lines.append((words[0], None))
        lines.append((f" {start}" if stacked else start, row))

    # Rich has no heading that spans columns, so each group is a table of its own, with the group's name as its title.
    is_titled = has_groups and not subject
    blocks = [_block(" " if is_titled else "", [Text(heading)], [[label] for label, _ in lines])]
    for title, members in groupby(places, key=lambda place: table.columns[place].group if is_titled else ""):
        spanned = list(members)
        names = [table.columns[place].group if subject else table.columns[place].name for place in spanned]
        cells = [_aligned([entries[place] for _, entries in table.rows]) for place in spanned]
        rows = [["" if row is None else column[row] for column in cells] for _, row in lines]
        blocks.append(
            _block(title or (" " if is_titled else ""), [Text(inert(n), justify="right") for n in names], rows)
        )
    piece = rich.table.Table.grid(padding=(0, 2))
    piece.add_row(*blocks)
    return subject, piece


def _block(title: str, headings: Sequence[Text], rows: Sequence[Sequence[RenderableType]]) -> rich.table.Table:
    block = rich.table.Table(title=inert(title), min_width=cell_len(inert(title)), box=box.SIMPLE_HEAD, padding=0)
    block.show_edge, block.title_style, block.header_style, block.border_style = False, "none", "none", "dim"
    for heading in headings:
        block.add_column(heading, no_wrap=True)
    for row in rows:
        block.add_row(*row)
    return block


def _aligned(entries: Sequence[Entry]) -> list[Align]:
    """Pad a column's marks and intervals to equal widths, so that the numbers' last digits line up."""
    signs, intervals = max(len(_SIGNS[e.mark]) for e in entries), max(len(e.interval) for e in entries)
    return [
        Align.right(
            Text.assemble(
                (inert(entry.text), _STYLES.get(entry.mark) or _WORDS.get(entry.text, "")),
                _SIGNS[entry.mark].ljust(signs),
                (entry.interval.rjust(intervals + 1) if intervals else "", "dim"),
            )
        )
        for entry in entries
    ]
