"""Renders the report as LaTeX. The file compiles by itself, and can be included in a paper that loads booktabs."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from pylatexenc import latexencode

from orchestrator.escaping import inert
from orchestrator.report.document import CLEARLY, LEGEND, Document, Entry, Quoted, Section, Table

_START = r"""% Compile this file, or \input it into a document that loads booktabs and graphicx.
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
% A character that pdfLaTeX does not know is shown by its number.
\DeclareRobustCommand\orchchar[2]{\ifdefined\Umathcode#2\else
  \ifcsname u8:\detokenize{#2}\endcsname#2\else[U+#1]\fi\fi}
% A table that is wider than the line is scaled down.
\providecommand\orchfit[1]{\ifdefined\resizebox
  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}\else#1\fi}
"""
_FORMS = {
    "overall": r"\textbf{%s}\rlap{$^\dagger$}",
    "best": r"\textbf{%s}",
    "tied": r"\underline{%s}",
    "differs": r"\textbf{%s}",
    "": "%s",
}
_NOT_ASCII_OR_GREEK = re.compile("[^ -~\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9]")
_EVERYDAY_LETTERS = re.compile("[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]")  # every LaTeX knows these
_CITE_KEYS = re.compile(r"[\w:./+-]+(, ?[\w:./+-]+)*", re.ASCII)
_QUOTED = r"\textsuperscript{\ddag}"
_ROWS = 45  # the most table rows that fit on a page
_FLOATS = 12  # tables between two page breaks, because LaTeX can queue only a limited number of floats


def latex(document: Document) -> str:
    """Return the document as LaTeX source."""
    lines = [_START, rf"\section*{{{_escaped(f'{document.title}: {document.status}')}}}"]
    for section in document.sections:
        lines += _section(section, document.intervals)
    return "\n".join([*lines, r"\orchend", ""])


def _section(section: Section, intervals: bool) -> Iterator[str]:
    yield rf"\subsection*{{{_escaped(section.title)}}}"
    for point in section.points:
        yield rf"\par\noindent {_escaped(point.text)}"
        yield from (rf"\par\noindent\quad {_escaped(detail)}" for detail in point.details)
    legend = [f"{_FORMS[mark] % '0.0'}~~{LEGEND[mark]}." for mark in section.marks()]
    notes = ([" ".join([*legend, _escaped(CLEARLY)])] if legend else []) + list(map(_escaped, section.notes))
    yield from (rf"\par\noindent{{\small {note}}}" for note in notes)
    pieces = [(table, start) for table in section.tables for start in range(0, len(table.rows), _ROWS)]
    for count, (table, start) in enumerate(pieces, 1):
        yield from _table(table, slice(start, start + _ROWS), intervals)
        yield r"\clearpage" if count % _FLOATS == 0 else ""


def _table(table: Table, rows: slice, intervals: bool) -> Iterator[str]:
    yield r"\begin{table}[htbp]\centering\small"
    yield rf"\caption{{{_escaped(f'{table.title} ({table.about})' if table.about else table.title)}}}\smallskip"
    yield r"\orchfit{" + "\n".join(_tabular(table, rows, intervals, _escaped)) + "}"
    yield r"\end{table}"


def tabular(table: Table, *, intervals: bool) -> str:
    """Return a table as a bare `tabular` environment, which needs only the package booktabs."""
    return "\n".join(_tabular(table, slice(None), intervals, _encoder(_inline_character))) + "\n"


def _tabular(table: Table, rows: slice, intervals: bool, encode: Callable[[str], str]) -> Iterator[str]:
    quoted: list[Quoted] = []

    def escaped(text: str) -> str:
        if not isinstance(text, Quoted):
            return encode(text)
        quoted.append(text)
        source = rf"~\cite{{{text.cite}}}" if _CITE_KEYS.fullmatch(text.cite) else encode(f" [{text.cite}]")
        return encode(text.name) + _QUOTED + (source if text.cite else "")

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    def shown(entry: Entry) -> str:
        if entry.is_text:
            return escaped(entry.text)
        number, interval = (re.sub(r"-(?=\d)", "$-$", t).replace("±", r"$\pm$") for t in (entry.text, entry.interval))
        return _FORMS[entry.mark] % number + (rf" {{\scriptsize{interval}}}" if intervals and interval else "")

    labels = len(table.headings)
    yield rf"\begin{{tabular}}{{{'l' * labels}{'r' * len(table.columns)}}}"
    yield r"\toprule"
    if groups := table.groups():
        yield line([""] * labels + [rf"\multicolumn{{{span}}}{{c}}{{{escaped(group)}}}" for group, span in groups])
        ends = accumulate((span for _, span in groups), initial=labels)
        yield "".join(rf"\cmidrule(lr){{{before + 1}-{last}}}" for before, last in pairwise(ends))
    yield line([*map(escaped, [*table.headings, *(column.name for column in table.columns)])])
    words = table.labels()[rows]
    is_grouped = not table.is_ranking and not all(row_labels[0] for row_labels in words)
    for number, (row_labels, (_, entries)) in enumerate(zip(words, table.rows[rows], strict=True)):
        if number == 0 or (is_grouped and row_labels[0]):
            yield r"\midrule"
        yield line([*map(escaped, row_labels), *map(shown, entries)])
    yield r"\bottomrule"
    if quoted:
        yield line(
            [rf"\multicolumn{{{labels + len(table.columns)}}}{{l}}{{\footnotesize{_QUOTED}Quoted from its source.}}"]
        )
    yield r"\end{tabular}"


def _encoder(rare_character: Callable[[re.Match[str]], str]) -> Callable[[str], str]:
    """Return a function that escapes a user's text.

    Braces keep a bracket, a parenthesis or a star from being read as an argument of the preceding command, and keep
    doubled signs such as -- from forming a ligature. pylatexenc's commands for alphabets other than Greek need extra
    packages, so `rare_character` writes those.
    """
    rules = [
        (re.compile(r"[\[\]*\x22]|^\(|([-,'])(?=\1)"), r"{\g<0>}"),
        (re.compile("[|]"), r"\\textbar"),
        (re.compile("`"), r"\\textasciigrave"),
        (_EVERYDAY_LETTERS, r"\g<0>"),
        (_NOT_ASCII_OR_GREEK, rare_character),
    ]
    our_rule = latexencode.UnicodeToLatexConversionRule(latexencode.RULE_REGEX, rules)
    encoder = latexencode.UnicodeToLatexEncoder(conversion_rules=[our_rule, "defaults"])
    return lambda text: encoder.unicode_to_latex(inert(text))


def _inline_character(found: re.Match[str]) -> str:
    """Write what the command `orchchar` does, for a file that can define no command."""
    known = rf"\ifcsname u8:\detokenize{{{found[0]}}}\endcsname{{{found[0]}}}\else[U+{ord(found[0]):04X}]\fi"
    return rf"{{\ifdefined\Umathcode{{{found[0]}}}\else{known}\fi}}"


_escaped = _encoder(lambda found: rf"\orchchar{{{ord(found[0]):04X}}}{{{found[0]}}}")
