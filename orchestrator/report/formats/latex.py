"""Renders the report as LaTeX. The file compiles by itself, and can be included in a paper that loads booktabs."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from orchestrator.escaping import inert
from orchestrator.report.document import Document, Entry, Table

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
% A table that is wider than the line is scaled down.
\providecommand\orchfit[1]{\ifdefined\resizebox
  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}\else#1\fi}
"""
_FORMS = {"overall": r"\textbf{%s}\rlap{$^\dagger$}", "tied": r"\underline{%s}", "": "%s"}
_FORMS |= dict.fromkeys(("best", "differs", "highest"), r"\textbf{%s}")
_CITE_KEYS = re.compile(r"[\w:./+-]+(, ?[\w:./+-]+)*", re.ASCII)
_QUOTED = r"\textsuperscript{\ddag}"
_ROWS = 45  # the most table rows that fit on a page
_FLOATS = 12  # tables between two page breaks, because LaTeX can queue only a limited number of floats


def latex(document: Document) -> str:
    """Return the document as LaTeX source."""
    lines = [_START, rf"\section*{{{_escaped(f'{document.title}: {document.status}')}}}"]
    for section in document.sections:
        lines.append(rf"\subsection*{{{_escaped(section.title)}}}")
        for text, details in section.points:
            lines += [rf"\par\noindent {_escaped(text)}", *(rf"\par\noindent\quad {_escaped(d)}" for d in details)]
        legend = [f"{_FORMS[mark] % '0.0'}~~{meaning}." for mark, meaning in section.legend().items()]
        lines += [rf"\par\noindent{{\small {note}}}" for note in (*legend, *map(_escaped, section.notes))]
        pages = (replace(t, rows=t.rows[n : n + _ROWS]) for t in section.tables for n in range(0, len(t.rows), _ROWS))
        for count, table in enumerate(pages, 1):
            caption = _escaped(f"{table.title} ({table.about})" if table.about else table.title)
            lines += [r"\begin{table}[htbp]\centering\small", rf"\caption[]{{{caption}}}\smallskip"]
            lines += [rf"\orchfit{{{tabular(table, intervals=document.intervals).strip()}}}", r"\end{table}"]
            lines.append(r"\clearpage" if count % _FLOATS == 0 else "")
    return "\n".join([*lines, r"\orchend", ""])


def tabular(table: Table, *, intervals: bool) -> str:
    """Return a table as a bare `tabular` environment, which needs only the package booktabs."""

    def shown(cell: str | Entry) -> str:
        if isinstance(cell, Entry):
            number, interval = (re.sub(r"-(?=\d)", "$-$", text).replace("±", r"$\pm$") for text in cell[:2])
            return _FORMS[cell.mark] % number + (rf" {{\scriptsize{interval}}}" if intervals and interval else "")
        if cell not in table.quoted:
            return _escaped(cell)
        name, cite = table.quoted[cell]
        source = rf"~\cite{{{cite}}}" if _CITE_KEYS.fullmatch(cite) else _escaped(f" [{cite}]")
        return _escaped(name) + _QUOTED + (source if cite else "")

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


def _escaped(text: str) -> str:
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
