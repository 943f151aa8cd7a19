"""Checks the file that `--output` names, and chooses its format."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from orchestrator.runs.folder import RECORD_FILE
from tasks.atomic import require_writable
from tasks.errors import InputError, suggest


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
