"""Renders a `Document` in each output format. Every format escapes users' text, so that it cannot act as markup."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import rich.table
import yaml
from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder
from rich import box
from rich.cells import cell_len
from rich.text import Text

from orchestrator.escaping import inert, plain_console, plain_text
from orchestrator.report.document import Column, Document, Entry, Table
from orchestrator.runs.record import RunRecord

_SIGNS = {"overall": "**", "best": "*", "tied": "~", "differs": "!", "highest": "^", "": ""}
_STYLES = {"overall": "bold green", "best": "bold", "highest": "bold", "tied": "underline", "differs": "yellow"}
_WORDS = {"failed": "red", "warning": "yellow", "pending": "dim", "-": "dim"}
_MARKED = {"overall": "**{}** †", "tied": "*{}*", "": "{}"} | dict.fromkeys(("best", "differs", "highest"), "**{}**")
# Characters that in Markdown could start a link, emphasis, code, mathematics, an emoji, a table's cell or a block.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")
_NUMBERED = re.compile(r"^(\d+)([.)]\s)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_PREAMBLE = r"""% Compile this file, or \input it into a document that loads booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\orchend{}
\else
  \documentclass{article}
  \usepackage[T1]{fontenc}
  \usepackage[margin=2cm]{geometry}
  \usepackage{booktabs,graphicx}
  \def\orchend{\end{document}}
  \begin{document}
\fi
% A table that is wider than the line is scaled down.
\providecommand\orchfit[1]{\ifdefined\resizebox
  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}\else#1\fi}
"""
_LATEX = {"overall": r"\textbf{%s}\rlap{$^\dagger$}", "tied": r"\underline{%s}", "": "%s"}
_LATEX |= dict.fromkeys(("best", "differs", "highest"), r"\textbf{%s}")
_CITE_KEYS = re.compile(r"[\w:./+-]+(, ?[\w:./+-]+)*", re.ASCII)
_QUOTED = r"\textsuperscript{\ddag}"
_PAGE_ROWS = 45  # the most table rows that fit on a page
_FLOATS = 12  # tables between two page breaks, because LaTeX can queue only a limited number of floats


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
    return plain_text(_drawn(table, intervals), styled=styled)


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


def markdown(document: Document) -> str:
    """Return the document as GitHub-flavoured Markdown."""
    blocks = [f"# {_in_markdown(document.title)}", document.status]
    for section in document.sections:
        blocks.append(f"## {_in_markdown(section.title)}")
        items = ([f"- {_in_markdown(text)}", *map(_in_markdown, details)] for text, details in section.points)
        blocks.append("\n".join("\n  - ".join(item) for item in items))
        for table in section.tables:
            blocks += [f"### {_in_markdown(table.title)}", _in_markdown(table.about)]
            blocks.append(markdown_table(table, intervals=document.intervals))
        blocks.append(" ".join(f"{_MARKED[mark].format('0.0')} {words}." for mark, words in section.legend().items()))
        blocks += map(_in_markdown, section.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table, *, intervals: bool) -> str:
    """Return one table alone, without its title."""

    def shown(cell: str | Entry) -> str:
        if isinstance(cell, str):
            return _in_markdown(cell)
        return f"{_MARKED[cell.mark].format(cell.text)} {cell.interval if intervals else ''}".strip()

    headings = [_in_markdown(f"{column.group} {column.name}") for column in table.columns]
    alignments = ["---" if is_text else "---:" for is_text in table.texts()]
    body = (list(map(shown, row)) for row in table.shown_rows())
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *body))


def _in_markdown(text: str) -> str:
    return _NUMBERED.sub(r"\1\\\2", _ACTIVE.sub(r"\\\g<0>", inert(text).strip())).translate(_ENTITIES)


def latex(document: Document) -> str:
    """Return the document as LaTeX source, which compiles by itself or in a paper that loads booktabs."""
    lines = [_PREAMBLE, rf"\section*{{{_in_latex(f'{document.title}: {document.status}')}}}"]
    for section in document.sections:
        lines.append(rf"\subsection*{{{_in_latex(section.title)}}}")
        for text, details in section.points:
            lines += [rf"\par\noindent {_in_latex(text)}", *(rf"\par\noindent\quad {_in_latex(d)}" for d in details)]
        legend = [f"{_LATEX[mark] % '0.0'}~~{meaning}." for mark, meaning in section.legend().items()]
        lines += [rf"\par\noindent{{\small {note}}}" for note in (*legend, *map(_in_latex, section.notes))]
        pages = (
            replace(t, rows=t.rows[n : n + _PAGE_ROWS])
            for t in section.tables
            for n in range(0, len(t.rows), _PAGE_ROWS)
        )
        for count, table in enumerate(pages, 1):
            caption = _in_latex(f"{table.title} ({table.about})" if table.about else table.title)
            lines += [r"\begin{table}[htbp]\centering\small", rf"\caption[]{{{caption}}}\smallskip"]
            lines += [rf"\orchfit{{{tabular(table, intervals=document.intervals).strip()}}}", r"\end{table}"]
            lines.append(r"\clearpage" if count % _FLOATS == 0 else "")
    return "\n".join([*lines, r"\orchend", ""])


def tabular(table: Table, *, intervals: bool) -> str:
    """Return a table as a bare `tabular` environment, which needs only the package booktabs."""

    def shown(cell: str | Entry) -> str:
        if isinstance(cell, Entry):
            number, interval = (re.sub(r"-(?=\d)", "$-$", text).replace("±", r"$\pm$") for text in cell[:2])
            return _LATEX[cell.mark] % number + (rf" {{\scriptsize{interval}}}" if intervals and interval else "")
        if cell not in table.quoted:
            return _in_latex(cell)
        name, cite = table.quoted[cell]
        source = rf"~\cite{{{cite}}}" if _CITE_KEYS.fullmatch(cite) else _in_latex(f" [{cite}]")
        return _in_latex(name) + _QUOTED + (source if cite else "")

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{{''.join('l' if is_text else 'r' for is_text in table.texts())}}}", r"\toprule"]
    if groups := table.groups():
        lines.append(line(rf"\multicolumn{{{span}}}{{c}}{{{shown(group)}}}" for group, span in groups))
        spans = zip(groups, accumulate(span for _, span in groups), strict=True)
        lines.append("".join(rf"\cmidrule(lr){{{last - span + 1}-{last}}}" for (group, span), last in spans if group))
    lines.append(line(shown(column.name) for column in table.columns))
    rows = list(table.shown_rows())
    has_blocks = table.is_grouped and not all(row[0] for row in rows)
    for number, row in enumerate(rows):
        if number == 0 or (has_blocks and row[0]):
            lines.append(r"\midrule")
        lines.append(line(map(shown, row)))
    lines.append(r"\bottomrule")
    if table.quoted:
        lines.append(rf"\multicolumn{{{len(table.columns)}}}{{l}}{{\footnotesize{_QUOTED}Quoted from its source.}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _in_latex(text: str) -> str:
    return _ENCODER.unicode_to_latex(inert(text))


def _rare_character(found: re.Match[str]) -> str:
    """Write a character so that an engine that does not know it shows its number, and needs no further package."""
    known = rf"\ifcsname u8:\detokenize{{{found[0]}}}\endcsname{{{found[0]}}}\else[U+{ord(found[0]):04X}]\fi"
    return rf"{{\ifdefined\Umathcode{{{found[0]}}}\else{known}\fi}}"


_RULES = [
    # Braces keep these from being read as an argument of the preceding command, or from forming a ligature such as --.
    (re.compile(r"[\[\]*\x22]|^\(|([-,'])(?=\1)"), r"{\g<0>}"),
    (re.compile("[|]"), r"\\textbar"),
    (re.compile("`"), r"\\textasciigrave"),
    (re.compile("[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]"), r"\g<0>"),  # every LaTeX knows these letters
    (re.compile("[^ -~\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9]"), _rare_character),  # neither ASCII nor Greek
]
_ENCODER = UnicodeToLatexEncoder(conversion_rules=[UnicodeToLatexConversionRule(RULE_REGEX, _RULES), "defaults"])


def render(template: str, /, **values: Any) -> str:
    """Fill the HTML template of this name with `values`. Pictures are embedded, and there is no script."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("formats")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if isinstance(value, str) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(values)


def page(document: Document, record: RunRecord, figures: Sequence[tuple[str, bytes]]) -> str:
    """Return a report's page, given the title and the PNG file of each figure. It opens with the first of those."""
    sweep = yaml.safe_dump(record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True).splitlines()
    return render("web_page.html", document=document, record=record, figures=figures, sweep=sweep)
