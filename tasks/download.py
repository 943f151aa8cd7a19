"""Downloading a file so that it can be resumed, and is kept only once it is verified."""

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
_IDLE_ATTEMPTS = 3  # in a row that bring no new byte
_PAUSE_SECONDS = 0.5


def download(
    url: str, target: Path, flaw_of: Callable[[Path], str | None], progress: Progress = lambda done, total: None
) -> Path:
    """Fetch `url` to `target`, unless a sound copy is there. What has arrived is kept for the next call.

    Args:
        url: The address.
        target: Where the file goes once it is whole.
        flaw_of: What is wrong with a whole file, or None.
        progress: Is told the bytes so far, and their total if the server gives one.

    Raises:
        DownloadError: If the file cannot be had, or is not the right one.
    """
    part = target.with_name(f"{target.name}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.is_file() and flaw_of(target) is None:
                return target
            for resumed in (True, False) if part.exists() else (False,):
                _fetch_whole(url, part, progress)
                if (flaw := flaw_of(part)) is None:
                    return part.replace(target)
                part.unlink()
                if not resumed:  # otherwise the bytes of an earlier call may be to blame
                    break
    except OSError as error:
        raise DownloadError(f"cannot save {url} as {target}: {error.strerror or error}") from error
    raise DownloadError(f"{url} gave a file that {flaw}")


def _fetch_whole(url: str, part: Path, progress: Progress) -> None:
    idle, most = 0, _size(part)
    while True:
        try:
            return _fetch_rest(url, part, progress)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            idle, most = 0 if _size(part) > most else idle + 1, max(most, _size(part))
            if refused or idle >= _IDLE_ATTEMPTS:
                kept = f"; the {_size(part):,} bytes so far are kept for the next try" if _size(part) else ""
                raise DownloadError(f"cannot download {url}: {first_line(error)}{kept}") from error
            time.sleep(_PAUSE_SECONDS * idle)


def _fetch_rest(url: str, part: Path, progress: Progress) -> None:
    done = _size(part)
    request = urllib.request.Request(
        url, headers={"User-Agent": "orch"} | ({"Range": f"bytes={done}-"} if done else {})
    )
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 416 and done:  # there is nothing beyond what we have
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
