"""Checks the file that `--output` names, and chooses its format."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from orchestrator.escaping import csv_text, inert
from orchestrator.runs.files import RECORD_FILE
from tasks.atomic import require_replaceable, require_writable, write_output
from tasks.errors import InputError, suggest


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


class Destination:
    """Where a command's text goes: the file of `--output`, or else standard output. `form` is any `--format`."""

    def __init__(self, output: Path | None, form: str | None) -> None:
        self.output, self.form = output and output.expanduser(), form

    def check(self, formats: Mapping[str, tuple[str, ...]], inputs: Iterable[Path] = ()) -> str:
        """Return the format to write, after refusing a file whose writing would destroy anything of the user's.

        Args:
            formats: The suffixes of each format that the command has. The first format is the default.
            inputs: The files that the command reads.
        """
        by_suffix = {suffix: name for name, suffixes in formats.items() for suffix in suffixes}
        by_suffix |= dict.fromkeys(("", ".txt"), next(iter(formats)))
        suffix = self.output.suffix.lower() if self.output else ""
        if self.form is None and suffix not in by_suffix:
            hint = f"Use one of {', '.join(filter(None, by_suffix))}, or give --format."
            raise InputError(f"--output {self.output}: orch writes no {suffix} file. {hint}")
        form = by_suffix[suffix] if self.form is None else self.form.lower()
        if form not in formats:
            raise InputError(f"--format {self.form}: unknown format. {suggest(form, formats)}")
        if self.output:
            require_output(self.output, inputs)
        return form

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
