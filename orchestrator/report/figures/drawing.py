"""The style, layout and file handling that all figures share."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.escaping import inert
from orchestrator.report.figures.names import method_name
from orchestrator.runs.scores import Score
from tasks.study.methods import GIVEN, METHODS

MOST_PANELS = 20
# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")

_METHOD_COLOURS = (*COLOURS, "#882255", "#999933", "#332288")  # the last three are from Paul Tol's palette
_OWN_COLOURS = ("#444444", "#cc3311", "#44aa99", "#aa4499", "#117733")  # for users' methods, whose lines are dashed
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label may contain dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
column_width: ContextVar[float | None] = ContextVar("column_width", default=None)  # as `styled` was given it
_NARROWEST = 0.7  # how far a panel may shrink so that another fits into a column


@contextmanager
def styled(width: float | None = None) -> Iterator[None]:
    """Apply the project's Matplotlib style within the context. Figures must be both made and saved inside it.

    With a `width` in inches, figures are made that wide, in smaller print, and leave their title to a paper's caption.
    """
    sizes: dict[Any, Any] = {"font.size": 7.5, "axes.titlesize": 7.5, "lines.linewidth": 1.2} if width else {}
    token = column_width.set(width)
    try:
        with matplotlib.rc_context(_STYLE | sizes), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
            yield
    finally:
        column_width.reset(token)


@dataclass(frozen=True)
class Drawing:
    """A Matplotlib figure with its title, and the `name` from which its file names are made."""

    name: str
    title: str
    figure: Figure

    def file(self, kind: str, *, dpi: int = 200) -> bytes:
        """Return the figure as the bytes of a file. `kind` is `png` or `pdf`."""
        with styled():
            self.figure.savefig(buffer := io.BytesIO(), format=kind, dpi=dpi)
        return buffer.getvalue()

    def legend(self) -> None:
        """Add one legend for all panels, below them."""
        found = [axes.get_legend_handles_labels() for axes in self.figure.axes]
        named = {label: handle for handles, labels in found for handle, label in zip(handles, labels, strict=True)}
        columns = max(int(self.figure.get_figwidth() / (0.55 + 0.06 * max(map(len, named), default=1))), 1)
        self.figure.legend(named.values(), named, loc="outside lower center", ncols=min(len(named), columns))


def panels(
    name: str, title: str, count: int, *, size: tuple[float, float] = (2.9, 2.5), across: int = 4, shared: bool = False
) -> tuple[Drawing, list[Axes]]:
    """Return a new drawing and its `count` panels, of which there are at most `MOST_PANELS`.

    Each panel is `size` inches large, and a row has at most `across` panels. With `shared`, they share both axes.
    """
    if count > MOST_PANELS:
        title += f" (the first {MOST_PANELS} of {count:,})"
    count = min(count, MOST_PANELS)
    if width := column_width.get():
        across = max(int(width / (_NARROWEST * size[0])), 1)
    columns = math.ceil(count / (rows := math.ceil(count / across)))
    if width:
        figure = Figure(
            (width, min(max(width / columns / size[0], _NARROWEST), 1) * size[1] * rows + 0.4), layout="constrained"
        )
    else:
        figure = Figure((width := max(size[0] * columns, 5.5), size[1] * rows + 0.9), layout="constrained")
        figure.suptitle(wrapped(title, int(width * 11)), fontweight="bold", fontsize=10)
    first = figure.add_subplot(rows, columns, 1)
    like = {"sharex": first, "sharey": first} if shared else {}
    others = [figure.add_subplot(rows, columns, place + 1, **like) for place in range(1, count)]
    return Drawing(name, title, figure), [first, *others]


def line_of(score: Score) -> dict[str, Any]:
    """Return the colour, style and label of the line of a score's method, which are the same in every figure."""
    label = re.sub("^_", " _", method_name(score))  # a legend leaves out what starts with an underscore
    if colour := dict(zip(METHODS, cycle(_METHOD_COLOURS))).get(score["method"]):
        return {"color": colour, "label": label}
    cells = score.run.record["cells"]
    theirs = ((cell["model"], m) if m == GIVEN else m for cell in cells for m in cell["methods"] if m not in METHODS)
    place = list(dict.fromkeys(theirs)).index((score["model"], GIVEN) if score["method"] == GIVEN else score["method"])
    return {"color": _OWN_COLOURS[place % len(_OWN_COLOURS)], "linestyle": "--", "label": label}


def wrapped(text: str, width: int = 36) -> str:
    """Escape a user's text and wrap it into at most four lines of `width` characters."""
    return textwrap.fill(" ".join(inert(text).split()), width, max_lines=4, placeholder="…")
