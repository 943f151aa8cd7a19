"""Finding a model's files, on the Hugging Face Hub or in a folder."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub  # it imports its parts only when they are used

from tasks.account import Item, Use
from tasks.errors import NotDownloadedError, WeightsError, first_line

T = TypeVar("T")

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")
HUB_SCHEME = "hf://"
HUB_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")
_ANSWER_SECONDS = 10
_HOW_TO_LOG_IN = (
    "set HF_TOKEN to a token from huggingface.co/settings/tokens, or run `hf auth login`. On a cluster, do that on the "
    "head and on every GPU host: run `~/orch/venv/bin/hf auth login` there, or export HF_TOKEN before `ray start`"
)


@dataclass(frozen=True)
class HubFile:
    """A file in a repository on the Hub. `names` are alternatives: the first that the repository has is used.

    With `is_for_workers`, each machine that embeds downloads it. Otherwise the driver does, and sends it to them.
    """

    repository: str
    names: tuple[str, ...]
    revision: str | None = None
    is_for_workers: bool = False

    def __str__(self) -> str:
        return f"{self.names[0]} of {self.repository!r}"

    def cached(self) -> Path | None:
        """Return the copy in the Hub's local cache, if there is one."""

        def find(name: str) -> Path | None:
            path = hub.try_to_load_from_cache(self.repository, name, revision=self.revision)
            return Path(path) if isinstance(path, str) else None

        return self._first(find)

    def get(self, *, online: bool) -> Path:
        """Return the copy in the Hub's local cache. It is downloaded only if there is none.

        Raises:
            WeightsError: If the file cannot be obtained. The message gives only the cause; the caller adds the model's
                name and how to supply a local file instead.
        """
        if cached := self.cached():
            return cached
        if not online:
            raise NotDownloadedError(f"cannot get {self} from the Hugging Face Hub: it has not been downloaded yet")
        return Path(self._first(lambda name: hub.hf_hub_download(self.repository, name, revision=self.revision)))

    def remote_size(self) -> int:
        """Ask the Hub for the file's size in bytes. Success also shows that this machine may download the file.

        Raises:
            WeightsError: For the same reasons as `get`.
        """
        url_of = partial(hub.hf_hub_url, self.repository, revision=self.revision)
        return self._first(lambda name: hub.get_hf_file_metadata(url_of(name), timeout=_ANSWER_SECONDS).size or 0)

    def _first(self, request: Callable[[str], T]) -> T:
        """Call `request` with each of `names` in turn, and return the result for the first that is found."""
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            for name in self.names[:-1]:
                with suppress(RemoteEntryNotFoundError):
                    if (answer := request(name)) is not None:
                        return answer
            return request(self.names[-1])
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            cause = hub_refusal(error) or first_line(error)
            raise WeightsError(f"cannot get {self} from the Hugging Face Hub: {cause}") from error


def hub_refusal(error: BaseException) -> str | None:
    """Say why the Hub gave no file and what to do about it, or return None if the error is not about the Hub.

    Libraries wrap the Hub's errors in their own, so the whole chain of causes is read.
    """
    from huggingface_hub import constants, errors, get_token

    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    answer = next((link for link in chain if isinstance(link, errors.HfHubHTTPError)), None)
    if answer is None:
        if any(isinstance(link, errors.OfflineModeIsEnabled) for link in chain):
            return "it has not been downloaded yet, and HF_HUB_OFFLINE forbids that. Unset the variable"
        # Releases of the Hub's client use different HTTP libraries, so their error is recognised by its name.
        for failure in (link for link in chain if "TransportError" in [kind.__name__ for kind in type(link).__mro__]):
            return (
                f"there is no connection to {constants.ENDPOINT} ({first_line(failure)}). Check the network and "
                "https_proxy, or download it elsewhere and copy the Hub's cache folder (HF_HOME) here"
            )
        return None
    has_token, status = get_token() is not None, answer.response.status_code
    match answer:
        case errors.GatedRepoError() if has_token and status != HTTPStatus.UNAUTHORIZED:
            return "the repository is gated, and this token's account has no access. Accept the terms on its web page"
        case errors.GatedRepoError():
            return f"the repository is gated. Accept the terms on its web page, and then {_HOW_TO_LOG_IN}"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision"
        case errors.RemoteEntryNotFoundError():
            return "the repository has no such file"
        case _ if has_token and status == HTTPStatus.UNAUTHORIZED:
            return f"the Hub rejects this machine's token, which may have expired. To replace it, {_HOW_TO_LOG_IN}"
        case errors.RepositoryNotFoundError() if has_token:
            return "there is no such repository, or this token's account may not see it. Check its name"
        case errors.RepositoryNotFoundError():
            return (
                "there is no such repository, or it is private; without a token the Hub does not say which. "
                f"Check its name, or {_HOW_TO_LOG_IN}"
            )
        case _ if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"the Hub or a proxy refuses access ({status}). If it is private or gated, {_HOW_TO_LOG_IN}"
    return f"it answers {status} {answer.response.reason_phrase}"


def hub_file_at(source: str) -> HubFile | None:
    """Parse `hf://owner/repository[@revision]/file`, or return None for any other text."""
    address = HUB_ADDRESS.fullmatch(source)
    return HubFile(address["repository"], (address["name"],), address["revision"]) if address else None


def weights_file(source: str, *, online: bool) -> Path:
    """Return the local file for `source`, which is an absolute path or `hf://owner/repository[@revision]/file`.

    Raises:
        WeightsError: If the file cannot be obtained. The message gives only the cause.
    """
    if on_hub := hub_file_at(source):
        return on_hub.get(online=online)
    if not Path(source).is_file():
        raise WeightsError(f"{source} is {'a folder, not a file' if Path(source).is_dir() else 'missing'}")
    return Path(source)


def read_config(path: Path) -> dict[str, Any]:
    """Read a model's JSON configuration file.

    Raises:
        WeightsError: If the file is missing or damaged.
    """
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise WeightsError(f"{path.parent} is not a model's folder: it has no {path.name}") from None
    except (OSError, ValueError, TypeError) as error:
        raise WeightsError(f"cannot read {path}: {first_line(error)}") from error


def account_of_weights(folder: Path, read: Collection[Path]) -> list[Item]:
    """Return an item for each file of weights in a model's folder, of which only some are `read`."""
    files = sorted(file for file in folder.iterdir() if file.suffix in WEIGHTS_SUFFIXES)
    return [Item("file", file.name, Use.USED if file in read else Use.UNUSED) for file in files]


def commit_of(file: Path) -> str:
    """Return the commit that a file in the Hub's local cache belongs to."""
    return next(folder.name for folder in file.parents if folder.parent.name == "snapshots")
