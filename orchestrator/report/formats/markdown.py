"""Renders the report as GitHub-flavoured Markdown."""

import re

from orchestrator.escaping import inert
from orchestrator.report.document import CLEARLY, LEGEND, Document, Entry, Table

_FORMS = {"overall": "**{}** †", "best": "**{}**", "tied": "*{}*", "differs": "**{}**", "": "{}"}
# Characters that could start a link, emphasis, code, mathematics, an emoji, a table's cell or a block.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")
_LIST = re.compile(r"^(\d+)([.)]\s)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown(document: Document) -> str:
    """Return the document as Markdown text."""
    blocks = [f"# {_escaped(document.title)}", document.status]
    for section in document.sections:
        blocks.append(f"## {_escaped(section.title)}")
        items = [
            [f"- {_escaped(p.text)}", *(f"  - {_escaped(detail)}" for detail in p.details)] for p in section.points
        ]
        blocks.append("\n".join(line for item in items for line in item))
        for table in section.tables:
            blocks += [
                f"### {_escaped(table.title)}",
                _escaped(table.about),
                markdown_table(table, intervals=document.intervals),
            ]
        if legend := [f"{_FORMS[mark].format('0.0')} {LEGEND[mark]}." for mark in section.marks()]:
            blocks.append(" ".join([*legend, CLEARLY]))
        blocks += map(_escaped, section.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table, *, intervals: bool) -> str:
    """Return one table alone, without its title."""

    def shown(entry: Entry) -> str:
        interval = entry.interval if intervals else ""
        return f"{_FORMS[entry.mark].format(_escaped(entry.text) if entry.is_text else entry.text)} {interval}".strip()

    headings = map(_escaped, [*table.headings, *(f"{column.group} {column.name}" for column in table.columns)])
    alignments = ["---"] * len(table.headings) + ["---:"] * len(table.columns)
    rows = zip(table.labels(), table.rows, strict=True)
    body = ([*map(_escaped, labels), *map(shown, entries)] for labels, (_, entries) in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *body))


def _escaped(text: str) -> str:
    return _LIST.sub(r"\1\\\2", _ACTIVE.sub(r"\\\g<0>", inert(text).strip())).translate(_ENTITIES)
