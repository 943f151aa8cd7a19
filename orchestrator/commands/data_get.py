"""`orch data get`: downloads and unpacks a benchmark, or explains how to get it by hand."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.downloads.origins import ORIGINS, Archive
from orchestrator.downloads.unpack import unpack
from orchestrator.events import Progress
from orchestrator.request import Request
from tasks.atomic import require_writable, write_file
from tasks.datasets.published import AUTHORS_SPLITS, BENCHMARKS, find_root, named_by
from tasks.datasets.shapes import ShapesSpec
from tasks.download import download
from tasks.errors import DownloadError, InputError, MissingInputError, first_few, suggest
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
    if name == "shapes":
        if local:
            raise InputError("orch draws the shapes itself, so they have no archive. Leave out --archive.")
        _write_drawings(data_folder / name)
        return
    if (known := named_by(Path(name))) is None:
        raise InputError(f"there is no dataset {name!r}. {suggest(name, [*ORIGINS, 'shapes'])}")
    origin, title, folder = ORIGINS[known], BENCHMARKS[known].title, _folder(data_folder.absolute(), known)
    if not origin.archives:
        if local:
            raise InputError(f"{title} comes in no fixed archive. `orch data get {known}` says how to unpack it.")
        instructions = origin.instructions.format(folder=folder)
        events.note(f"{title} has no direct link, so nothing was downloaded.\n{instructions}")
    else:
        require_writable(folder, "--to")
        with FileLock(folder / ".lock"):
            given = [_unpack_local(path, origin.archives, folder) for path in local]
            for archive in origin.archives:
                if archive not in given and not any(any(folder.glob(sign)) for sign in archive.signs):
                    _download(archive, folder)
        events.note(f"{title} is in {folder}")
    events.note(f"Its format is `{origin.format}`; `orch data check` verifies it. {origin.terms} Check its terms.")


def _write_drawings(folder: Path) -> None:
    """Write the drawings, `labels.csv`, and in `new` an unlisted drawing of each unseen test pair. Keep what exists."""
    table = folder / "labels.csv"
    if not os.path.lexists(table):
        require_writable(folder, "--to")
        manifest = ShapesSpec(format="shapes").read()
        labels, drawings = manifest.labels, manifest.source
        assert not isinstance(drawings, Path)
        files = {name: name for name in manifest.images}
        for pair in (labels.mask("test") & ~labels.mask("train")).ravel().nonzero()[0].tolist():
            attr, figure = labels.names_of(pair)
            files[f"new/{attr}-{figure}.png"] = f"new/{attr}/{figure}/0.png"
        for file, drawing in files.items():
            if not os.path.lexists(folder / file):
                write_file(folder / file, drawings.read(drawing))
        text = manifest.table.select("image", "attr", "obj", "split").write_csv()
        write_file(table, text.encode())  # last, as it marks the folder as complete
    events.note(f"The drawings are in {folder}. Their format is `table`, with the path {table}")


def _folder(data_folder: Path, name: str) -> Path:
    """Return the dataset's folder: an existing one under any of its names, or else `data_folder / name`.

    A folder that holds only the dataset's raw images is not used.
    """
    try:
        found = find_root(data_folder / name)
    except MissingInputError:
        return data_folder / name
    return data_folder / name if found.name in ("release_dataset", "ut-zap50k-images") else found


def _unpack_local(path: Path, archives: Sequence[Archive], folder: Path) -> Archive:
    """Unpack a local file into `folder`, and return which of a dataset's archives it is."""
    require_file(path, "the archive")
    flaws = []
    for archive in archives:
        if (flaw := unpack(archive, folder, path)) is None:
            return archive
        flaws.append(f"as {archive.url}, it {flaw}")
    raise InputError(f"{path} is no archive of this dataset, so nothing of it was unpacked:{first_few(flaws)}")


def _download(archive: Archive, folder: Path) -> None:
    """Download an archive, verify it by unpacking it into `folder`, and delete the download."""
    path = folder / ".downloads" / archive.url.rpartition("/")[2]
    try:
        with events.progress(f"Downloading {path.name}", 0, "MB") as meter:
            download(archive.url, path, partial(unpack, archive, folder), partial(_show_progress, meter)).unlink()
    except DownloadError as error:
        hint = f" {AUTHORS_SPLITS}" if archive.marker.endswith(".t7") else ""
        advice = "Run again to go on, or get the file by other means and pass --archive."
        raise DownloadError(f"{error}. {advice}{hint}") from None


def _show_progress(meter: Progress, done: int, total: int | None) -> None:
    """Update the progress meter from byte counts, rounded up to whole megabytes."""
    meter.set(-(-done // _MEGABYTE), -(-(total or done + _MEGABYTE) // _MEGABYTE))
