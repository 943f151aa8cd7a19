"""Checks the file that `--output` names, and chooses its format."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.runs.folder import RECORD_FILE
from tasks.atomic import require_writable, write_file
from tasks.errors import InputError, suggest
from tasks.ownership import require_replaceable


def require_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that cannot be written, or whose writing would destroy an input or a run's results."""
    require_writable(output.parent, "--output")
    if output.exists() and not output.is_file():
        raise InputError(f"--output {output}: this is no file. Give a file's name.")
    if (output.parent / RECORD_FILE).is_file() and output.suffix in (".parquet", ".json"):
        raise InputError(f"--output {output}: that could overwrite a run's results. Choose another name.")
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"--output {output}: that would overwrite one of the inputs. Choose another name.")


def format_of(asked: str | None, output: Path | None, suffixes: Mapping[str, tuple[str, ...]]) -> str:
    """Return the `asked` format, or else the format that matches the file's suffix, or else the first in `suffixes`."""
    if asked is None:
        fitting = [name for name, own in suffixes.items() if output and output.suffix.lower() in own]
        return next(iter(fitting or suffixes))
    if asked.lower() not in suffixes:
        raise InputError(f"--format {asked}: unknown format. {suggest(asked, suffixes)}")
    return asked.lower()


@dataclass(frozen=True)
class Destination:
    """Where a command's text goes: the file of `--output`, or else standard output. `form` is any `--format`."""

    output: Path | None
    form: str | None

    def check(
        self, formats: Mapping[str, tuple[str, ...]], inputs: Iterable[Path], what: str, is_own: Callable[[Path], bool]
    ) -> str:
        """Return the format to write, after refusing a file whose writing would destroy anything of the user's.

        Args:
            formats: The suffixes of each format that the command has. The first format is the default.
            inputs: The files that the command reads.
            what: The kind of file that the command writes, as an error message should name it.
            is_own: A function that tells whether an existing file is of that kind, and so may be replaced.
        """
        form = format_of(self.form, self.output, formats)
        if self.output:
            require_output(self.output, inputs)
            require_replaceable(self.output, what, is_own)
        return form

    def write(self, text: str) -> None:
        """Write the text to the file, or to standard output."""
        if self.output:
            write_file(self.output, text.encode())
        else:
            sys.stdout.write(text)
