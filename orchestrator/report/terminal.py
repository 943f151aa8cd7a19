"""The report as rich tables, arranged to fit the terminal's width."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.report.grid import Grid, Row, grids
from orchestrator.report.metrics import NOTES, check_metrics, metric_groups
from orchestrator.runs.folder import Run
from orchestrator.terminal.settings import aligned_settings, setting_words
from orchestrator.terminal.text import inert, inert_lines
from tasks.errors import counted

_LEGEND = "* best of its row   ** best of its table   - undefined"
_MARK_WIDTH = 2


def print_report(console: Console, run: Run, metrics: Sequence[str] = ()) -> None:
    """Print a run's tables, with the usual metrics or those asked for, and then its warnings and failures."""
    found = list(grids(run))
    check_metrics(metrics, found)
    console.print(Text.assemble((inert(run.record["name"]), "bold"), f": {_progress(run)}"))
    shown: set[str] = set()
    for grid in found:
        for group in metric_groups(grid, metrics):
            shown.update(group)
            for part, table in _fitted(console, grid, grid.methods, group):
                console.print()
                console.print(_title(grid, part))
                console.print(table)
    for line in _choices(run):
        console.print(line)
    console.print()
    for note in [_LEGEND] * any(grid.task != "analysis" for grid in found) + [NOTES[m] for m in NOTES if m in shown]:
        console.print(note, style="dim")
    for warning in run.record.get("warnings", ()):
        console.print(Text.assemble(("warning: ", "yellow"), inert_lines(warning)))
    failures: dict[str, list[str]] = {}
    for failure in run.record["failures"]:
        failures.setdefault(failure["error"], []).append(failure["label"])
    for error, labels in failures.items():
        more = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
        console.print(Text.assemble(("failed: ", "red"), f"{inert(labels[0])}{more}: {inert_lines(error)}"))


def _choices(run: Run) -> Iterator[str]:
    """What tuning chose, a line for each evaluation."""
    cells = {cell["cell"]: cell for cell in run.record["cells"]}
    chosen = [row for row in run.table("trials").filter("chosen").to_dicts() if row["cell"] in cells]
    if chosen:
        yield "\nChosen on validation data"
    heading = None
    for row, settings in zip(chosen, aligned_settings(chosen, ("geometry", "weighting", "base_point")), strict=True):
        if heading != (heading := f"  {row['experiment']}: {row['model']} on {row['dataset']}, {settings}"):
            yield inert(heading)
        values = ", ".join(setting_words(name, row[name]) for name in cells[row["cell"]]["tuned"])
        yield f"    {row['method']}{', closed world' * (row['world'] == 'closed')}: {values}"


def _progress(run: Run) -> str:
    lacking = {cell["cell"]: cell["status"] for cell in run.record["cells"] if cell["status"] in ("failed", "pending")}
    parts = [counted(len({cell["cell"] for cell in run.record["cells"]}), "cell")]
    parts += [f"{count:,} {status}" for status, count in Counter(lacking.values()).items()]
    return ", ".join(parts) + {"running": " (not finished)", "interrupted": " (interrupted)"}.get(
        run.record["status"], ""
    )


def _fitted(
    console: Console, grid: Grid, methods: Sequence[str | None], metrics: Sequence[str]
) -> Iterator[tuple[Sequence[str], Table]]:
    """Tables that fit, each with its metrics: as many as there is room for, and failing that fewer methods."""
    unbounded = console.options.update_width(10_000)
    for count, stacked in product(range(len(metrics), 0, -1), (False, True)):
        table = _table(grid, methods, metrics[:count], stacked=stacked)
        if console.measure(table, options=unbounded).maximum <= console.width:
            break
    else:
        if (half := len(methods) // 2) > 1:
            yield from _fitted(console, grid, methods[:half], metrics)
            yield from _fitted(console, grid, methods[half:], metrics)
            return
    yield metrics[:count], table
    if metrics[count:]:
        yield from _fitted(console, grid, methods, metrics[count:])


def _title(grid: Grid, metrics: Sequence[str]) -> Text:
    about = [f"{grid.world} world" if grid.world else grid.task]
    about += filter(None, (setting_words(name, value) for name, value in grid.constants().items()))
    subject = f": {metrics[0]}" if len(metrics) == 1 and grid.task != "analysis" else ""
    return Text.assemble((inert(f"{grid.experiment} on {grid.dataset}{subject}"), "bold"), f" ({', '.join(about)})")


def _table(grid: Grid, methods: Sequence[str | None], metrics: Sequence[str], *, stacked: bool) -> Table:
    """A table in which a model's name stands beside its settings or, if `stacked`, above them."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column("model", overflow="fold")
    columns = []
    for method in methods:
        heading, *lines = _column(grid, method, metrics)
        table.add_column(heading, no_wrap=True)
        columns.append(lines)
    models = [inert(row.settings["model"]) for row in grid.rows]
    settings = aligned_settings([row.settings for row in grid.rows], grid.axes())
    stacked, width = stacked and any(settings), max(map(cell_len, models))
    for place, model in enumerate(models):
        name = model if place == 0 or models[place - 1] != model else ""
        if stacked and name:
            table.add_row(Text(name))
        label = f" {settings[place]}" if stacked else f"{set_cell_size(name, width)}  {settings[place]}".rstrip()
        table.add_row(Text(label), *(lines[place] for lines in columns))
    return table


def _column(grid: Grid, method: str | None, metrics: Sequence[str]) -> list[Text]:
    """A method's heading, and its line for each row, with the metrics side by side."""
    parts = []
    for metric in metrics:
        best = grid.best(metric)
        numbers = [_number(grid, row, method, metric, best) for row in grid.rows]
        heading = method if method and len(metrics) == 1 else metric
        width = max(len(heading), *map(len, numbers)) + 1
        # A heading ends above the digits, unless only the room of the marks lets it fit.
        overhang = min(_MARK_WIDTH if method else 0, width - 1 - len(heading))
        parts.append(
            [Text((heading + " " * overhang).rjust(width)), *(Text(" " * (width - len(n))) + n for n in numbers)]
        )
    lines = [Text().join(line) for line in zip(*parts, strict=True)]
    if method and len(metrics) > 1:
        lines[0] = Text(f"{method.center(len(lines[0]))}\n") + lines[0]
    return lines


def _number(grid: Grid, row: Row, method: str | None, metric: str, best: float | None) -> Text:
    outcome, value = row.outcomes.get(method, ""), row.value(method, metric)
    if value is None:
        word = outcome if isinstance(outcome, str) else "-"
        return Text(word + " " * _MARK_WIDTH * bool(method), style="red" if word == "failed" else "dim")
    if method is None:
        return Text(f"{value:.2f}" if abs(value) >= 1 else f"{value:#.3g}")
    mark = "**" if round(value, 2) == best else "*" if round(value, 2) == grid.best(metric, [row]) else ""
    return Text(f"{value:.2f}{mark:<{_MARK_WIDTH}}", style={"**": "bold green", "*": "bold"}.get(mark, ""))
