"""The style, layout and files that all figures share."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.escaping import inert

# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")

_MOST_PANELS = 20
_NARROWEST = 0.7  # how far a panel may shrink so that another fits into a column
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label may contain dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
}


@dataclass(frozen=True)
class Chart:
    """A figure that is yet to be drawn.

    Attributes:
        name: What its files are called.
        title: Its title, which a figure for a paper leaves to the caption.
        panels: What each panel shows, by the panel's title.
        plot: The function that draws that into a panel.
        note: What it must always say, lest it be taken for something else.
        size: Each panel's width and height in inches.
        across: The most panels in a row.
        shared: Whether the panels share both axes.
    """

    name: str
    title: str
    panels: Mapping[str, Any]
    plot: Callable[[Axes, Any], None]
    note: str = ""
    size: tuple[float, float] = (2.9, 2.5)
    across: int = 4
    shared: bool = False

    def draw(self, width: float | None = None) -> Figure:
        """Draw the figure. With a `width` in inches, it is that wide, in smaller print, and has no title."""
        count, across = min(len(self.panels), _MOST_PANELS), self.across
        notes = [self.note, f"The first {count} of {len(self.panels):,} panels" if count < len(self.panels) else ""]
        if width:
            across = max(int(width / (_NARROWEST * self.size[0])), 1)
        rows = math.ceil(count / across)
        columns = math.ceil(count / rows)
        inches = width or max(self.size[0] * columns, 5.5)
        height = min(max(inches / columns / self.size[0], _NARROWEST), 1) * self.size[1] * rows
        with _styled(width):
            figure = Figure((inches, height + (0.4 if width else 0.9) + 0.2 * any(notes)), layout="constrained")
            lines = [
                wrapped(text, int(inches * (15 if width else 11)))
                for text in ("" if width else self.title, *notes)
                if text
            ]
            if lines:
                figure.suptitle("\n".join(lines), fontsize="medium" if width else "large")
            for place, (title, content) in enumerate(list(self.panels.items())[:count], 1):
                like = {"sharex": figure.axes[0], "sharey": figure.axes[0]} if self.shared and figure.axes else {}
                panel = figure.add_subplot(rows, columns, place, **like)
                panel.set_title(wrapped(title, int(inches / columns * 13)))
                self.plot(panel, content)
            found = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
            if named := {label: handle for pairs in found for handle, label in pairs}:
                room = max(int(inches / (0.55 + 0.06 * max(map(len, named)))), 1)
                figure.legend(named.values(), named, loc="outside lower center", ncols=min(len(named), room))
        return figure


def file_of(figure: Figure, kind: str, *, dpi: int = 200) -> bytes:
    """Return a figure as the bytes of a file. `kind` is `png` or `pdf`."""
    buffer = io.BytesIO()
    with _styled(None):
        figure.savefig(buffer, format=kind, dpi=dpi)
    return buffer.getvalue()


@contextmanager
def _styled(width: float | None) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | {"font.size": 7.5 if width else 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def wrapped(text: str, width: int) -> str:
    """Escape a user's text and wrap it into at most four lines of `width` characters."""
    return textwrap.fill(" ".join(inert(text).split()), width, max_lines=4, placeholder="…")
