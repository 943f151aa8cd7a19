"""Renders the report as GitHub-flavoured Markdown."""

import re

from orchestrator.escaping import inert
from orchestrator.report.document import Document, Entry, Table

_FORMS = {"overall": "**{}** †", "tied": "*{}*", "": "{}"} | dict.fromkeys(("best", "differs", "highest"), "**{}**")
# Characters that could start a link, emphasis, code, mathematics, an emoji, a table's cell or a block.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")
_LIST = re.compile(r"^(\d+)([.)]\s)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown(document: Document) -> str:
    """Return the document as Markdown text."""
    blocks = [f"# {_escaped(document.title)}", document.status]
    for section in document.sections:
        blocks.append(f"## {_escaped(section.title)}")
        items = ([f"- {_escaped(text)}", *map(_escaped, details)] for text, details in section.points)
        blocks.append("\n".join("\n  - ".join(item) for item in items))
        for table in section.tables:
            blocks += [f"### {_escaped(table.title)}", _escaped(table.about)]
            blocks.append(markdown_table(table, intervals=document.intervals))
        blocks.append(" ".join(f"{_FORMS[mark].format('0.0')} {words}." for mark, words in section.legend().items()))
        blocks += map(_escaped, section.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table, *, intervals: bool) -> str:
    """Return one table alone, without its title."""

    def shown(cell: str | Entry) -> str:
        if isinstance(cell, str):
            return _escaped(cell)
        return f"{_FORMS[cell.mark].format(cell.text)} {cell.interval if intervals else ''}".strip()

    headings = [_escaped(f"{column.group} {column.name}") for column in table.columns]
    alignments = ["---" if is_text else "---:" for is_text in table.texts()]
    body = (list(map(shown, row)) for row in table.shown_rows())
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *body))


def _escaped(text: str) -> str:
    return _LIST.sub(r"\1\\\2", _ACTIVE.sub(r"\\\g<0>", inert(text).strip())).translate(_ENTITIES)
