"""Resumable downloads. A file gets its final name only after it has been verified."""

import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from tasks.errors import DownloadError, first_line
from tasks.textfile import is_web_page

Progress = Callable[[int, int | None], None]

_CHUNK = 1 << 18
_TIMEOUT_SECONDS = 30
_IDLE_ATTEMPTS = 3  # give up after this many attempts in a row that bring no new bytes
_PAUSE_SECONDS = 0.5


def download(
    url: str, target: Path, flaw_of: Callable[[Path], str | None], progress: Progress = lambda done, total: None
) -> Path:
    """Download `url` to `target`, unless a valid copy is already there, and return `target`.

    An interrupted download leaves a `.part` file, from which the next call resumes.

    Args:
        url: The address to download.
        target: Where to put the file once it is complete and verified.
        flaw_of: A function that returns what is wrong with a complete file, or None if the file is valid.
        progress: A callback that gets the number of bytes so far, and the total if the server gives one.

    Raises:
        DownloadError: If the file cannot be downloaded or saved, or fails verification.
    """
    part = target.with_name(f"{target.name}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.is_file() and flaw_of(target) is None:
                return target
            for _ in range(2 if part.exists() else 1):  # an earlier call's bytes may be bad, so start afresh once
                _fetch_whole(url, part, progress)
                if (flaw := flaw_of(part)) is None:
                    return part.replace(target)
                part.unlink()
    except OSError as error:
        raise DownloadError(f"cannot save {url} as {target}: {error.strerror or error}") from error
    raise DownloadError(f"{url} gave a file that {flaw}")


def _fetch_whole(url: str, part: Path, progress: Progress) -> None:
    """Download into `part` until the file is complete, retrying after connection and server errors."""
    idle, most = 0, _size(part)
    while True:
        try:
            return _fetch_rest(url, part, progress)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            idle = 0 if _size(part) > most else idle + 1
            most = max(most, _size(part))
            if refused or idle >= _IDLE_ATTEMPTS:
                kept = f"; the {_size(part):,} bytes so far are kept for the next try" if _size(part) else ""
                raise DownloadError(f"cannot download {url}: {first_line(error)}{kept}") from error
            time.sleep(_PAUSE_SECONDS * idle)


def _fetch_rest(url: str, part: Path, progress: Progress) -> None:
    """Make one request for the bytes that `part` still lacks, and append them."""
    done = _size(part)
    headers = {"User-Agent": "orch"} | ({"Range": f"bytes={done}-"} if done else {})
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 416 and done:  # "Range Not Satisfiable": `part` already reaches the end of the file
            return
        raise
    with response:
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", "")) if response.status == 206 else None
        done = min(int(start[1]), done) if start else 0
        total = None if response.length is None else done + response.length
        chunk = response.read1(_CHUNK)
        if not done and is_web_page(chunk):
            raise DownloadError(f"{url} gave a web page in place of the file, perhaps a login or an error")
        with part.open("ab") as file:
            file.truncate(done)
            while chunk:
                done += file.write(chunk)
                progress(done, total)
                chunk = response.read1(_CHUNK)
        if total is not None and done < total:
            raise ConnectionError(f"the connection closed after {done:,} of {total:,} bytes")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
