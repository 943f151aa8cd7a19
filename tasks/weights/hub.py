"""Finding files on the Hugging Face Hub."""

import re
from pathlib import Path

from tasks.errors import WeightsError, first_line

HUB_SCHEME = "hf://"
HUB_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")


def hub_file(repository: str, *names: str, revision: str | None = None, online: bool) -> Path:
    """The first of `names` that a repository has, in the hub's local cache. A copy there is used without asking.

    Raises:
        WeightsError: With the cause alone; the caller knows the model and the fix.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
                return Path(cached)
        for name in names[:-1] if online else ():
            try:
                return Path(hf_hub_download(repository, name, revision=revision))
            except errors.RemoteEntryNotFoundError:
                continue
        name = names[-1]
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=not online))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = first_line(error.__cause__ or error) if online else "it has not been downloaded yet"
        raise WeightsError(f"cannot get {names[0]} of {repository!r} from the Hugging Face Hub: {cause}") from error


def weights_file(source: str, *, online: bool) -> Path:
    """The file that `source` means: an absolute path, or `hf://owner/repository[@revision]/file`.

    Raises:
        WeightsError: With the cause alone.
    """
    if address := HUB_ADDRESS.fullmatch(source):
        return hub_file(address["repository"], address["name"], revision=address["revision"], online=online)
    if not Path(source).is_file():
        raise WeightsError(f"{source} is {'a folder, not a file' if Path(source).is_dir() else 'missing'}")
    return Path(source)


def commit_of(file: Path) -> str:
    """The commit that a file of the hub's local cache belongs to."""
    return next(folder.name for folder in file.parents if folder.parent.name == "snapshots")
