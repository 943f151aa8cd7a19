"""`orch data get`: downloads and unpacks a benchmark, or explains how to get it by hand."""

import os
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.downloads import drawings
from orchestrator.downloads.origins import ORIGINS, Archive
from orchestrator.downloads.unpack import BadArchiveError, members_of, unpack
from orchestrator.events import Progress
from orchestrator.request import Request
from tasks.atomic import require_writable
from tasks.checkpoints.guard import content_digest
from tasks.datasets.layout import find_root
from tasks.datasets.published import AUTHORS_SPLITS, BENCHMARKS, named_by
from tasks.download import download
from tasks.errors import DownloadError, InputError, MissingInputError, suggest
from tasks.textfile import require_file

_MEGABYTE = 10**6


def data_get(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="mit-states, ut-zappos, vaw-czsl, clothing16k, cgqa, waterbirds or celeba; or the tutorial's shapes.",
        ),
    ],
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder of all datasets.  [default: $ORCH_DATA, or data]")
    ] = None,
    archive: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A copy of one of its archives. May be repeated.")
    ] = None,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
) -> int:
    request = Request("data_get", name, to, archives=archive or ())
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: object) -> int:
    folder = Path(request.folder or os.environ.get("ORCH_DATA") or "data").expanduser()
    get_dataset(request.subject, folder, [Path(path).expanduser() for path in request.archives])
    return 0


def get_dataset(name: str, data_folder: Path, local: Sequence[Path]) -> None:
    """Download and unpack the missing parts of a benchmark. `local` lists archives to use instead of downloading.

    Raises:
        InputError: On an unknown name, or a local archive that is not one of the dataset's.
        DownloadError: If an archive cannot be downloaded.
        StorageError: If an archive cannot be unpacked.
    """
    if name == drawings.NAME:
        if local:
            raise InputError("orch draws the shapes itself, so they have no archive. Leave out --archive.")
        drawings.write_drawings(data_folder / name)
        return
    if (known := named_by(Path(name))) is None:
        raise InputError(f"there is no dataset {name!r}. {suggest(name, [*ORIGINS, drawings.NAME])}")
    origin, title, folder = ORIGINS[known], BENCHMARKS[known].title, _folder(data_folder.absolute(), known)
    if not origin.archives:
        if local:
            raise InputError(f"{title} comes in no fixed archive. `orch data get {known}` says how to unpack it.")
        events.note(
            f"{title} has no direct link, so nothing was downloaded.\n{origin.instructions.format(folder=folder)}"
        )
    else:
        require_writable(folder, "--to")
        given = {_identify(path, origin.archives, title): path for path in local}
        with FileLock(folder / ".lock"):
            for archive in sorted(origin.archives, key=lambda archive: archive not in given):
                if archive in given or not any(any(folder.glob(sign)) for sign in archive.signs):
                    _fetch_and_unpack(archive, given.get(archive), folder)
        events.note(f"{title} is in {folder}")
    events.note(f"Its format is `{origin.format}`; `orch data check` verifies it. {origin.terms} Check its terms.")


def _folder(data_folder: Path, name: str) -> Path:
    """Return the dataset's folder: an existing one under any of its names, or else `data_folder / name`.

    A folder that holds only the dataset's raw images is not used.
    """
    try:
        found = find_root(data_folder / name)
    except MissingInputError:
        return data_folder / name
    return data_folder / name if found.name in ("release_dataset", "ut-zap50k-images") else found


def _identify(path: Path, archives: Sequence[Archive], title: str) -> Archive:
    """Return which of a dataset's archives a local file is, judging by its members, and verify its checksum."""
    require_file(path, "the archive")
    with members_of(path) as members:
        names = [str(member.name) for member in members]
    for archive in archives:
        if any(fnmatch(name, archive.marker) for name in names):
            if flaw := _wrong_hash(archive, path):
                raise BadArchiveError(path, flaw)
            return archive
    raise InputError(
        f"{path} is no archive of {title}: it holds nothing like {' or '.join(a.marker for a in archives)}."
    )


def _fetch_and_unpack(archive: Archive, local: Path | None, folder: Path) -> None:
    """Unpack an archive into `folder`. Without a `local` copy, download it first and delete the download afterwards."""
    name = archive.url.rpartition("/")[2]
    try:
        if (path := local) is None:
            with events.progress(f"Downloading {name}", 0, "MB") as meter:
                path = download(
                    archive.url, folder / ".downloads" / name, partial(_flaw, archive), partial(_show_progress, meter)
                )
        with events.progress(f"Unpacking {path.name}", 0, "files") as meter:
            unpack(path, folder, archive.inner, meter.set)
    except DownloadError as error:
        advice = "Run again to go on, or get the file by other means and pass --archive."
        if archive.marker.endswith(".t7"):
            advice += f" {AUTHORS_SPLITS}"
        raise DownloadError(f"{error}. {advice}") from None
    except BadArchiveError as error:
        if local:
            raise
        (folder / ".downloads" / name).unlink()
        raise DownloadError(f"{archive.url} gave a file that {error.flaw}. Run again to download it anew.") from None
    if not local:
        path.unlink()


def _show_progress(meter: Progress, done: int, total: int | None) -> None:
    """Update the progress meter from byte counts, rounded up to whole megabytes."""
    meter.set(-(-done // _MEGABYTE), -(-(total or done + _MEGABYTE) // _MEGABYTE))


def _flaw(archive: Archive, path: Path) -> str | None:
    """Return what is wrong with a downloaded file, or None if it is the expected archive."""
    try:
        with members_of(path) as members:
            if not any(fnmatch(str(member.name), archive.marker) for member in members):
                return f"holds nothing like {archive.marker}"
    except BadArchiveError as error:
        return _wrong_hash(archive, path) or error.flaw
    return _wrong_hash(archive, path)


def _wrong_hash(archive: Archive, path: Path) -> str | None:
    if archive.sha256 and (found := content_digest(path)) != archive.sha256:
        return f"has the wrong checksum (SHA-256 {found}, not {archive.sha256})"
    return None
