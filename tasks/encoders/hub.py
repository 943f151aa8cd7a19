"""Finding files on the Hugging Face Hub."""

from pathlib import Path

from tasks.errors import WeightsError, first_line


def hub_file(repository: str, name: str, revision: str | None, *, online: bool) -> Path:
    """A repository's file, in the hub's local cache. A copy that is already there is used without asking the hub.

    Raises:
        WeightsError: With the cause alone; the caller knows the model and the fix.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=not online))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = first_line(error.__cause__ or error) if online else "it has not been downloaded yet"
        raise WeightsError(f"cannot get {name} of {repository!r} from the Hugging Face Hub: {cause}") from error


def commit_of(file: Path) -> str:
    """The commit that a file of the hub's local cache belongs to."""
    return next(folder.name for folder in file.parents if folder.parent.name == "snapshots")
