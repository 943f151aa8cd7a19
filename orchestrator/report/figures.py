"""The figures of a run. Each kind has a function that yields its charts, given the run and the scores to show."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import StrMethodFormatter
from PIL import Image

from orchestrator.escaping import inert
from orchestrator.report.names import labels_of, metric_title, place_name, placed, shared_settings
from orchestrator.report.verdicts import beaten_by
from orchestrator.runs.files import KEY, Run, group_accuracies
from orchestrator.runs.scores import PLACE, ROWS, Estimate, Score, distinct, grouped, metrics_of, rankings
from tasks.study.axes import REPEATS
from tasks.study.choices import ALL, layer_number
from tasks.study.methods import GIVEN, METHODS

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
_METHOD_COLOURS = (*COLOURS, "#882255", "#999933", "#332288")  # the last three are from Paul Tol's palette
_OWN_COLOURS = ("#444444", "#cc3311", "#44aa99", "#aa4499", "#117733")  # for users' methods, whose lines are dashed
_MOST_RANKED = 8
_MOST_CONCEPTS = 40  # the most attributes, and the most objects, that a heat map shows
_MOST_WRITTEN = 16  # a heat map with more rows or columns than this has no numbers written in it
_MARGINS, _NAME_INCHES, _NUMBER_INCHES = 1.4, 0.15, 0.25  # the last two are the least that a heat map's column needs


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
            lines = list(filter(None, ("" if width else self.title, *notes)))
            if heading := "\n".join(wrapped(line, int(inches * (15 if width else 11))) for line in lines):
                figure.suptitle(heading, fontsize="medium" if width else "large")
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


def charts_of(run: Run, scores: Sequence[Score]) -> list[Chart]:
    """Return every figure for which the run has the data."""
    done = [score for score in scores if score.values]
    kinds = (_ranking, _curves, _heat_maps, _few_shot, _depth, _tuning, _variance, _radii, _samples)
    return [chart for kind in kinds for chart in kind(run, done)]


def _lines(scores: Sequence[Score]) -> dict[Score, dict[str, Any]]:
    """Return the colour, style and label of each score's line. A method has the same colour in every figure."""
    cells, labels, lines = scores[0].run.record["cells"], labels_of(scores), {}
    words = (f"{m} of {cell['model']}" if m == GIVEN else m for cell in cells for m in cell["methods"])
    colours = dict(zip(dict.fromkeys(word for word in words if word not in METHODS), cycle(_OWN_COLOURS)))
    colours |= zip(METHODS, cycle(_METHOD_COLOURS))
    variants: dict[str, dict[str, int]] = {}
    for score in scores:
        method, label = score.word("method"), labels[score].method_name or labels[score].model_name
        known = variants.setdefault(method, {})
        style = ("-", "--", ":", "-.")[(known.setdefault(label, len(known)) + (method not in METHODS)) % 4]
        label = re.sub("^_", " _", inert(label))  # a legend leaves out what starts with an underscore
        lines[score] = {"color": colours[method], "linestyle": style, "label": label}
    return lines


def _panels(scores: Sequence[Score], *without: str, by_method: bool = False) -> dict[str, list[Score]]:
    """Group scores into panels by their model and their settings but those `without`, and perhaps `by_method`."""
    panels: dict[str, list[Score]] = {}
    for score, label in labels_of(scores, without).items():
        panels.setdefault(str(label if by_method else label._replace(method_name="")), []).append(score)
    return panels


def _experiments(scores: Iterable[Score], kind: str, title: str) -> Iterator[tuple[str, str, list[Score]]]:
    """Yield the name, the title and the scores of a figure for each experiment, dataset and world."""
    for (experiment, dataset, task, world), members in grouped(scores, ("experiment", *PLACE)).items():
        subject = f"{experiment} on {members[0].titles['dataset']} ({shared_settings(members)})"
        yield f"{kind}-{experiment}-{dataset}-{world or task}", f"{title}: {subject}", members


def _only_first(scores: Iterable[Score]) -> str:
    """Return the note for a figure that shows only the first of the splits and seeds that the tables average."""
    firsts = ((axis, s.parts[0][axis]) for s in scores for axis in REPEATS if s[axis] != s.parts[0][axis])
    parts = dict.fromkeys(f"{'split' if axis == 'split_seed' else 'seed'} {seed}" for axis, seed in firsts)
    return f"Only {', '.join(parts)}; the tables have means" if parts else ""


def _ranking(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """The best results of each dataset, with their intervals."""

    def plot(panel: Axes, order: list[Score]) -> None:
        metric, labels, lines, shown = order[0].headline, labels_of(order), _lines(order), order[:_MOST_RANKED]
        for place, score in enumerate(shown):
            value, low, high = np.array(score.estimate(metric), float)
            colour, is_beaten = lines[score]["color"], beaten_by(order, place, metric) is not None
            panel.plot([low, high], [place, place], color=colour)
            panel.plot(value, place, "o", markersize=6, color=colour, markerfacecolor="white" if is_beaten else colour)
        panel.set_yticks(range(len(shown)), [wrapped(str(labels[score]), 38) for score in shown], fontsize="small")
        panel.set(xlabel=metric_title(metric), ylim=(len(shown) - 0.5, -0.5))

    if panels := {place_name(order[0]): order for order in rankings(scores)}:
        size = (5.6, 0.9 + 0.26 * min(max(map(len, panels.values())), _MOST_RANKED))
        note = "Lines: 95% intervals. Hollow: significantly behind another"
        yield Chart("ranking", "The best results", panels, plot, note, size, 2)


def _curves(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """Seen against unseen accuracy, with a panel for each row of the report's table and a line for each method."""
    curves, drawn = run.table("curves").filter(calibration="exact").partition_by(ROWS, as_dict=True), set()

    def plot(panel: Axes, members: list[Score], lines: dict[Score, Any]) -> None:
        for score in members:
            seen, unseen = curves[score.parts[0].key(ROWS)].select("seen", "unseen")
            best = (seen * unseen / (seen + unseen + 1e-9)).arg_max()
            panel.plot(unseen, seen, marker="o", markevery=[best], **lines[score])[0].sticky_edges.x[:] = [0]
        panel.update_datalim([(0, 0)])
        panel.set(xlabel="unseen accuracy (%)", ylabel="seen accuracy (%)")

    having = (score for score in scores if score.parts[0].key(ROWS) in curves)
    for name, title, members in _experiments(having, "curves", "Seen against unseen accuracy, with dots at hm_exact"):
        # Given scores are drawn in every panel, as they are what the other lines are to be compared with.
        given, panels = [score for score in members if score["method"] == GIVEN], dict[str, list[Score]]()
        for label, score in placed(members):
            if score not in given:
                panels.setdefault(str(label._replace(method_name="")), [*given]).append(score)
        if (content := frozenset(score.key(KEY) for score in members)) not in drawn:
            drawn.add(content)
            lines = partial(plot, lines=_lines(members))
            yield Chart(name, title, panels or {"": given}, lines, _only_first(members), shared=True)


def _heat_maps(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """The accuracy of each dataset's best result, by attribute and object."""
    for order in rankings(scores):
        best, first = order[0], order[0].parts[0]
        pairs = group_accuracies(run, first.about, first.outcomes).filter(kind="pair")
        if pairs.is_empty():
            continue
        title = f"{'Pair' if best.task.predicts_pairs else 'Object'} accuracy on {place_name(best)}"
        if best.task.predicts_pairs:
            title += ", with no bias" if pairs["calibrated_accuracy"].has_nulls() else ", calibrated on val"
        title += "" if pairs["seen"].all() else ". Unseen pairs are framed"
        attrs, objs = (min(pairs[kind].n_unique(), _MOST_CONCEPTS) for kind in ("attr", "obj"))
        step = 0.5 if max(attrs, objs) <= _MOST_WRITTEN else 0.2
        name = f"accuracy-{best['dataset']}-{best['world'] or best['task']}"
        panels = {str(labels_of(order)[best]): pairs}
        yield Chart(name, title, panels, _heat_map, _only_first([best]), (3 + step * objs, 1.3 + step * attrs))


def _heat_map(panel: Axes, pairs: pl.DataFrame) -> None:
    room = panel.figure.bbox.width / panel.figure.dpi - _MARGINS
    most, names = {"attr": _MOST_CONCEPTS, "obj": min(_MOST_CONCEPTS, max(int(room / _NAME_INCHES), 2))}, {}
    for kind, noun, axis in (("attr", "attributes", panel.yaxis), ("obj", "objects", panel.xaxis)):
        counts = pairs.group_by(kind).agg(pl.sum("count")).sort("count", kind, descending=[True, False])
        names[kind] = sorted(counts[kind].head(most[kind]))
        axis.set_ticks(range(len(names[kind])), [wrapped(name, 24) for name in names[kind]])
        if len(counts) > most[kind]:
            axis.set_label_text(f"the {most[kind]} commonest of {len(counts)} {noun}")
    accuracy = np.full((len(names["attr"]), len(names["obj"])), np.nan)
    is_written = max(accuracy.shape) <= _MOST_WRITTEN and len(names["obj"]) * _NUMBER_INCHES <= room
    shown = pairs.filter(pl.col(kind).is_in(names[kind]) for kind in names)
    for attr, obj, seen, value in shown.select(*names, "seen", pl.coalesce("calibrated_accuracy", "accuracy")).rows():
        y, x = names["attr"].index(attr), names["obj"].index(obj)
        accuracy[y, x] = value
        if not seen:
            panel.add_patch(Rectangle((x - 0.45, y - 0.45), 0.9, 0.9, fill=False, color="#d55e00", lw=1 + is_written))
        if is_written:
            panel.text(x, y, f"{value:.0f}", ha="center", va="center", color="white" if value > 60 else "black")
    picture = panel.imshow(accuracy, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    panel.figure.colorbar(picture, label="accuracy (%); grey: no test image")
    panel.set_facecolor("#d9d9d9")
    panel.set_xticklabels(panel.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")


def _few_shot(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """Accuracy against the number of shots: the mean over seeds, in a band of one standard deviation."""

    def plot(panel: Axes, members: list[Score], counts: list[int | None], lines: dict[Score, Any]) -> None:
        metric, members = members[0].headline, sorted(members, key=lambda score: counts.index(score["shots"]))
        for label in dict.fromkeys(lines[score]["label"] for score in members):
            along = [score for score in members if lines[score]["label"] == label]
            points = [(counts.index(s["shots"]), s.values[metric], s.spread(metric) or 0) for s in along]
            places, means, spreads = np.array(points, float).T
            (line,) = panel.plot(places, means, marker="o", **lines[along[0]])
            panel.fill_between(places, means - spreads, means + spreads, color=line.get_color(), alpha=0.2, lw=0)
        panel.set_xticks(range(len(counts)), [str(shots or "all") for shots in counts])
        panel.set(xlabel="training images of each pair", ylabel=metric_title(metric))

    having = (score for score in scores if score.headline and score["source"] == "images")
    for name, title, members in _experiments(having, "shots", "Few-shot curves"):
        counts = sorted({score["shots"] for score in members}, key=lambda shots: shots or np.inf)
        if len(counts) > 1:
            curves = partial(plot, counts=counts, lines=_lines(members))
            yield Chart(name, title, _panels(members, "shots"), curves, "Bands: standard deviations", shared=True)


def _depth(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """The accuracy of attributes and of objects against the layer that a cell was fitted on."""
    words = {"attr_acc": "attributes", "obj_acc": "objects", "avg_acc": "objects", "worst_group_acc": "worst group"}

    def plot(panel: Axes, members: list[Score]) -> None:
        members, places = sorted(members, key=lambda s: layer_number(s["features"]) or np.inf), range(len(members))
        for colour, metric in zip(COLOURS, (metric for metric in words if metric in members[0].values), strict=False):
            values, lows, highs = np.array([s.estimate(metric) or Estimate(np.nan) for s in members], float).T
            panel.plot(places, values, "-o", color=colour, label=words[metric])
            panel.fill_between(places, lows, highs, color=colour, alpha=0.2, lw=0)
        panel.set_xticks(places, [str(layer_number(score["features"]) or "out") for score in members])
        panel.set(xlabel="block, or the output", ylabel="accuracy (%)", ylim=(0, 100))

    having = (score for score in scores if score.headline and score["features"] not in (None, ALL))
    for name, title, members in _experiments(having, "depth", "Accuracy by depth"):
        panels = _panels(members, "features", by_method=True)
        if panels := {label: layers for label, layers in panels.items() if len(layers) > 1}:
            yield Chart(name, title, panels, plot, "Bands: 95% intervals")


def _tuning(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """Each trial's validation score against each tuned setting. In a grid, a line joins the best at each number."""
    trials = run.table("trials").drop_nulls("value").partition_by(ROWS, as_dict=True)

    def plot(panel: Axes, content: tuple[str, list[Score]], lines: dict[Score, Any]) -> None:
        setting, members = content
        for score in members:
            tried, colour = trials[score.parts[0].key(ROWS)].sort(setting), lines[score]["color"]
            if not tried[setting].dtype.is_numeric():
                tried = tried.with_columns(pl.col(setting).cast(pl.String).map_elements(inert, pl.String))
            elif tried[setting][0] > 0 and tried[setting][-1] >= 100 * tried[setting][0]:
                panel.set_xscale("log")
                panel.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter="")
            is_grid = len(tried) == np.prod([tried[name].n_unique() for name in score["tuned"]])
            if is_grid and tried[setting].dtype.is_numeric():
                best = tried.group_by(setting, maintain_order=True).agg(pl.max("value"))
                panel.plot(*best, **lines[score] | {"label": ""})
            panel.scatter(tried[setting], tried["value"], s=10, c=colour, alpha=0.6, label=lines[score]["label"])
            chosen = tried.filter("chosen")
            panel.scatter(chosen[setting], chosen["value"], s=70, c="none", edgecolors=colour)
        panel.set(xlabel=inert(setting), ylabel=f"{tried['metric'][0]} on val")

    having = (score for score in distinct(scores) if score.parts[0].key(ROWS) in trials)
    for (dataset, task, world), members in grouped(having, PLACE).items():
        panels: dict[str, tuple[str, list[Score]]] = {}
        for label, alike in _panels(members).items():
            for score in alike:
                for setting in score["tuned"]:
                    panels.setdefault(f"{label}: {setting}", (setting, []))[1].append(score)
        name, title = f"tuning-{dataset}-{world or task}", f"Trials on {place_name(members[0])}. Rings mark the choice"
        yield Chart(name, title, panels, partial(plot, lines=_lines(members)), _only_first(members))


def _variance(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """The variance of images and primitives by dataset. With intrinsic primitives, this is the paper's Figure 3."""

    def plot(panel: Axes, members: list[Score], suffix: str) -> None:
        bars = {f"variance_attr{suffix}": "attribute primitives", f"variance_obj{suffix}": "object primitives"}
        places, names = np.arange(len(members)), [wrapped(score.titles["dataset"], 16) for score in members]
        for shift, (metric, label) in enumerate((bars | {"variance": "images"}).items()):
            values = np.array([score.values.get(metric) for score in members], float)
            panel.bar(places + 0.27 * (shift - 1), values, 0.27, color=COLOURS[shift], label=label)
        panel.set_xticks(places, names, rotation=20 if len(members) > 2 else 0)
        panel.set(ylabel="mean squared distance")

    for (experiment,), members in grouped((s for s in scores if "variance" in s.values), ["experiment"]).items():
        suffix = "_intrinsic" if "variance_attr_intrinsic" in metrics_of(members) else ""
        title = f"Variance of images and {suffix[1:] or 'tangent'} primitives: {experiment}"
        yield Chart(f"variance-{experiment}", title, _panels(members), partial(plot, suffix=suffix))


def _radii(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """How far attributes, objects and images lie from the hyperbolic origin, as in the paper's Figures 4 and 5."""
    words = {"attr": "attributes", "obj": "objects", "image": "images"}
    radii = run.table("radii").partition_by(ROWS, as_dict=True)

    def plot(panel: Axes, members: list[Score]) -> None:
        kinds, values = radii[members[0].parts[0].key(ROWS)].select("kind", "radius")
        values = values.round(9)  # a range as narrow as rounding error cannot be divided into bins
        edges = np.histogram_bin_edges(values.to_numpy(), 30).tolist()
        for colour, (kind, label) in zip(COLOURS, words.items(), strict=False):
            radius = values.filter(kinds == kind).to_numpy()
            panel.hist(radius, edges, weights=[100 / len(radius)] * len(radius), color=colour, alpha=0.6, label=label)
        panel.set(xlabel="radius", ylabel="share (%)")

    having = (score for score in distinct(scores) if score.parts[0].key(ROWS) in radii)
    for (dataset,), members in grouped(having, ["dataset"]).items():
        title = f"Distance from the origin on {members[0].titles['dataset']}"
        yield Chart(f"radii-{dataset}", title, _panels(members), plot, _only_first(members))


def _samples(run: Run, scores: Sequence[Score]) -> Iterator[Chart]:
    """Some training images of each dataset, as in the paper's Figure 6."""

    def plot(panel: Axes, jpeg: bytes) -> None:
        panel.imshow(Image.open(io.BytesIO(jpeg), formats=["JPEG"]))
        panel.set_axis_off()

    samples = run.table("pictures").filter(pl.col("outcomes").is_null())
    for dataset, title in {score["dataset"]: score.titles["dataset"] for score in scores}.items():
        rows = samples.filter(dataset=dataset).select("attr", "obj", "jpeg").rows()
        if panels := {f"{attr} {obj}": jpeg for attr, obj, jpeg in rows}:
            yield Chart(f"samples-{dataset}", f"Samples of {title}", panels, plot, size=(1.6, 1.6), across=6)
