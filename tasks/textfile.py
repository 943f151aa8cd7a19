"""Reading users' text files, whatever encoding and line endings their editor saved them with."""

import codecs
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from tasks.errors import InputError, MissingInputError, suggest

# The first that fits is taken. Almost any bytes fit Windows-1252, and UTF-16 and UTF-32 need a byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UTF_8_LETTER = re.compile(rb"[\xc2-\xde][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_OTHER_KINDS = {b"PK\x03\x04": "a spreadsheet or a zip archive", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
MAX_BYTES = 1 << 29
_CHUNK = 1 << 20


def require_file(path: Path, what: str) -> None:
    """Raise an `InputError` unless `path` is a readable file. `what` names the wanted file in the message."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        raise InputError(f"{path}: this is a folder. Give the path of {what}.")
    if not os.path.exists(path):  # noqa: PTH110
        hint = ""
        if os.path.isdir(path.parent):  # noqa: PTH112
            siblings = sorted(other.name for other in path.parent.iterdir() if other.suffix == path.suffix)
            hint = f" {suggest(path.name, siblings)}" if 0 < len(siblings) <= 20 else ""
        raise MissingInputError(f"{path}: no such file. Correct the path of {what}.{hint}")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: no permission to read {what}.")


def is_web_page(start: bytes) -> bool:
    """Return whether a file's first bytes are HTML, as when a server's error page was saved in place of the file."""
    return start.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html", b"<head"))


def read_bytes(path: Path, most: int = MAX_BYTES) -> bytes:
    """Return a file's content, unpacked if it is gzipped. Refuse tar archives and content of over `most` bytes."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            chunks = iter(partial((gzip.GzipFile(fileobj=file) if zipped else file).read, _CHUNK), b"")
            raw = b"".join(islice(chunks, most // _CHUNK + 1))
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path}: this file is cut off or damaged ({error}). Get it again.") from None
    if len(raw) > most:
        raise InputError(f"{path}: it holds over {most:,} bytes, which is the limit. Is it the right file?")
    if raw[257:262] == b"ustar":
        raise InputError(f"{path}: this file is a tar archive. Unpack it, and give the path of what it holds.")
    return raw


def read_text(path: Path, notes: list[str] | None = None, *, encoding: str | None = None, most: int = MAX_BYTES) -> str:
    """Return a file's text, with every line ending converted to a line feed.

    Without an `encoding`, it is detected. If the file is taken for Windows-1252, a warning is appended to `notes`.
    """
    raw = read_bytes(path, most)
    if is_web_page(raw[:64]):
        raise InputError(f"{path}: this is a web page, perhaps a login or a quota notice. Download the file again.")
    for mark, kind in _OTHER_KINDS.items():
        if raw.startswith(mark):
            raise InputError(f"{path}: this file is {kind}. Unpack it, or save it as plain text.")
    if encoding is None:  # with a finite threshold, the library rejects some tables of file names as unlike prose
        fitting = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        encoding = min((match.encoding for match in fitting), key=_ENCODINGS.index, default="utf_8")
        if encoding == "cp1252" and _UTF_8_LETTER.search(raw):  # read so, one label would become two
            encoding = "utf_8"
        if encoding == "cp1252" and notes is not None:
            notes.append(f"{path}: not UTF-8, so read as Windows-1252. If its accents look wrong, save it as UTF-8.")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as plain UTF-8 text.")
    # Files that were joined keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith("```"):  # copied from a page with its code fence; the lines keep their numbers
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    return text


def lines_of(text: str) -> Iterator[str]:
    """Yield each line of a text with its line feed, without copying the whole text."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
