"""The report in a terminal, with tables arranged to fit its width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from orchestrator.report.document import CLEARLY, LEGEND, Document, Entry, Section, Table
from orchestrator.terminal.text import inert

_SIGNS = {"overall": "**", "best": "*", "tied": "~", "differs": "!", "": ""}
_STYLES = {"overall": "bold green", "best": "bold", "tied": "underline", "differs": "yellow"}
_WORDS = {"failed": "red", "warning": "yellow", "pending": "dim", "-": "dim"}


def print_document(console: Console, document: Document) -> None:
    """The summaries come last, where the scrolling stops."""
    console.print(Text.assemble((inert(document.title), "bold"), f": {document.status}"))
    for section in sorted(document.sections, key=lambda section: section.summary):
        _print_section(console, section, intervals=document.intervals)


def _print_section(console: Console, section: Section, *, intervals: bool) -> None:
    def indented(text: str, depth: int, style: str = "") -> None:
        for place, line in enumerate(Text(inert(text), style).wrap(console, max(console.width - depth - 2, 1))):
            line.rstrip()
            console.print(Text(" " * (depth + 2 if place else depth)) + line, soft_wrap=True)

    if section.points:
        console.print(f"\n{inert(section.title)}", style="bold")
    for point in section.points:
        indented(point.text, 2, _WORDS.get(point.text.partition(":")[0], ""))
        for detail in point.details:
            indented(detail, 4)
    for table in section.tables:
        for subject, lines in _fitted(table if intervals else _without_intervals(table), console.width):
            title = inert(f"{table.title}: {subject}" if subject else table.title)
            console.print(Text.assemble("\n", (title, "bold"), f" ({inert(table.about)})" if table.about else ""))
            console.print(Text("\n").join(lines), soft_wrap=True)
    legend = [f"{_SIGNS[mark]:>2} {LEGEND[mark]}" for mark in section.marks()]
    if section.tables:
        console.print()
    for note in [*legend, *([CLEARLY] if legend else []), *section.notes]:
        indented(note, 0 if section.tables else 2, "dim")


def _without_intervals(table: Table) -> Table:
    return replace(table, rows=[(labels, [replace(e, interval="") for e in entries]) for labels, entries in table.rows])


def _fitted(table: Table, width: int, places: Sequence[int] | None = None) -> Iterator[tuple[str, list[Text]]]:
    """Pieces that fit, each with as many parts as there is room for, and failing that with fewer groups."""
    places = range(len(table.columns)) if places is None else places
    parts = list(dict.fromkeys(table.columns[place].part for place in places))
    for count, stacked in product(range(len(parts), 0, -1), (False, True)):
        chosen = [place for place in places if table.columns[place].part in parts[:count]]
        subject, lines = _lines(table, chosen, stacked=stacked)
        if max(line.cell_len for line in lines) <= width:
            break
    else:
        if subject and (half := len(chosen) // 2):
            yield from _fitted(table, width, chosen[:half])
            yield from _fitted(table, width, chosen[half:])
            lines = []
    if lines:
        yield (subject, lines)
    if rest := [place for place in places if place not in chosen]:
        yield from _fitted(table, width, rest)


def _lines(table: Table, places: Sequence[int], *, stacked: bool) -> tuple[str, list[Text]]:
    """A name that all columns share, and the lines. A model stands beside its settings or, if `stacked`, above."""
    piece = replace(table, columns=[table.columns[place] for place in places])
    names, groups = [column.name for column in piece.columns], piece.groups()
    subject = names[0] if groups and len(set(names)) == 1 else ""
    names, groups = ([group for group, _ in groups], []) if subject else (names, groups)
    columns = [
        _column(inert(name), [entries[p] for _, entries in table.rows]) for name, p in zip(names, places, strict=True)
    ]

    labels = [list(map(inert, words)) for words in table.labels()]
    stacked = stacked and len(labels[0]) > 1
    widths = [max(map(cell_len, words)) for words in zip(*labels, strict=True)]
    starts = [
        " ".join(set_cell_size(w, n) for w, n in [*zip(row, widths, strict=True)][stacked:] if n) for row in labels
    ]
    starts = [table.headings[0], *(f" {start}" if stacked else start for start in starts)]
    margin = max(map(cell_len, starts))
    heading, *rows = (Text(set_cell_size(s, margin)) + Text().join(c) for s, *c in zip(starts, *columns, strict=True))

    above, at = " " * margin, 0
    for group, span in groups:
        above += inert(group).center(sum(column[0].cell_len for column in columns[at : at + span]))
        at += span
    lines = [*([Text(above)] if groups else []), heading, Text("─" * heading.cell_len, "dim")]
    for words, row in zip(labels, rows, strict=True):
        lines += [Text(words[0]), row] if stacked and words[0] else [row]
    for line in lines:
        line.rstrip()
    return subject, lines


def _column(name: str, entries: Sequence[Entry]) -> list[Text]:
    """Its heading and its entries, equally wide, with the numbers' last digits under each other."""
    signs, intervals = max(len(_SIGNS[e.mark]) for e in entries), max(len(e.interval) for e in entries)
    tail = signs + intervals + bool(intervals)
    width = max(max(len(entry.text) for entry in entries) + tail, cell_len(name)) + 1 + (not signs)
    overhang = min(tail, width - 1 - cell_len(name))
    return [Text(" " * (width - overhang - cell_len(name)) + name + " " * overhang)] + [
        Text.assemble(
            " " * (width - tail - len(entry.text)),
            (entry.text, _STYLES.get(entry.mark) or _WORDS.get(entry.text, "")),
            _SIGNS[entry.mark].ljust(signs),
            (entry.interval.rjust(tail - signs), "dim"),
        )
        for entry in entries
    ]
