"""Checks the file that `--output` names, chooses its format, and formats rows as text."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer
from rich.cells import cell_len

from orchestrator.escaping import csv_text, inert
from orchestrator.runs.files import RECORD_FILE
from tasks.atomic import require_replaceable, require_writable, write_output
from tasks.errors import InputError, suggest

Formats = Mapping[str, tuple[str, ...]]  # the suffixes of each format of a command. The first format is the default


def require_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that cannot be written, or whose writing would destroy an input, results or a user's work."""
    require_writable(output.parent, "--output")
    if output.exists() and not output.is_file():
        raise InputError(f"--output {output}: this is no file. Give a file's name.")
    if (output.parent / RECORD_FILE).is_file() and output.suffix in (".parquet", ".json"):
        raise InputError(f"--output {output}: that could overwrite a run's results. Choose another name.")
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"--output {output}: that would overwrite one of the inputs. Choose another name.")
    require_replaceable(output)


def format_option(formats: Formats) -> Any:
    """Return the option `--format` of a command that has these formats."""
    *others, last = formats
    return typer.Option("--format", metavar="F", help=f"{', '.join(others)} or {last}.  [default: by --output]")


class Destination:
    """Where a command's text goes, which is the file `output` or else standard output, and in which `form`.

    A file is refused if writing it would destroy anything of the user's, such as one of the command's `inputs`.
    """

    def __init__(self, output: Path | None, form: str | None, formats: Formats, inputs: Iterable[Path] = ()) -> None:
        self.output = output and output.expanduser()
        by_suffix = {suffix: name for name, suffixes in formats.items() for suffix in suffixes}
        by_suffix |= dict.fromkeys(("", ".txt"), next(iter(formats)))
        suffix = self.output.suffix.lower() if self.output else ""
        if form is None and suffix not in by_suffix:
            hint = f"Use one of {', '.join(filter(None, by_suffix))}, or give --format."
            raise InputError(f"--output {self.output}: orch writes no {suffix} file. {hint}")
        self.form = by_suffix[suffix] if form is None else form.lower()
        if self.form not in formats:
            raise InputError(f"--format {form}: unknown format. {suggest(self.form, formats)}")
        if self.output:
            require_output(self.output, inputs)

    def write(self, text: str) -> None:
        """Write the text to the file, or to standard output."""
        if self.output:
            write_output(self.output, text.encode())
        else:
            sys.stdout.write(text)


def rows_text(form: str, columns: Sequence[str], rows: Sequence[Mapping[str, Any]], *, words: int) -> str:
    """Return rows as `jsonl`, `csv` or a `table`, in which all but the first `words` columns are aligned right."""
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    if form == "csv":
        return csv_text(columns, rows)
    # Rich's own table takes about a millisecond for each row, and there may be a million.
    padded = []
    for place, name in enumerate(columns):
        cells = [name, *(_cell(row[name]) for row in rows)]
        width, pad = max(map(cell_len, cells)), str.ljust if place < words else str.rjust
        padded.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*padded, strict=True))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else inert(str(value))
