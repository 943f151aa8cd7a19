"""What every kind of model in a sweep file provides."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ValidationInfo

from tasks.checkpoints.guard import FileGuard
from tasks.checkpoints.hub import HUB_ADDRESS, HUB_SCHEME
from tasks.encoders.interface import DECODERS, PRECISIONS, Mode
from tasks.encoders.outlook import Outlook
from tasks.encoders.override import PreprocessOverride
from tasks.errors import WeightsError
from tasks.spec import Spec, expand, locate, one_of

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.base import Encoder

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SHORT_PRECISIONS = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Traits:
    """What planning must know of a model.

    Attributes:
        geometry: Its own geometry.
        has_text: Whether it embeds prompts.
        zero_shot: What its zero-shot scores read: the images' `vectors`; their `patches`, which only the loaded model
            has; or patches that are `lost`, because its vectors come from a file.
        lower_case: Whether its prompts must be put in lower case, because its tokenizer leaves that undone.
    """

    geometry: str
    has_text: bool
    zero_shot: Literal["vectors", "patches", "lost"] = "vectors"
    lower_case: bool = False


@dataclass(frozen=True)
class Weights:
    """Exactly which weights a model has.

    Attributes:
        identity: Everything about them that determines the embeddings, as JSON values; no names or paths.
        revision: Their commit or content hash, for the run's record.
        traits: What they say of the model.
        files: Every file that loading reads, under a relative path that would suit a copy of it.
        warnings: What had to be assumed.
        digests: The hash of each of `files`, as it went into the identity.
        former_identity: The identity that release 0.1.0 gave them and its fitted files name, if that differs.
    """

    identity: Mapping[str, Any]
    revision: str
    traits: Traits
    files: Mapping[str, Path] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    former_identity: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Lookup:
    """How a spec may find out about its weights.

    Attributes:
        digest: A file's content hash.
        downloads: The folder for files that do not come from a model hub.
        online: Whether anything may be downloaded.
    """

    digest: Callable[[Path], str]
    downloads: Path
    online: bool


class ModelSpec(Spec):
    """A model's entry in a sweep file."""

    encoder: str


class EncoderSpec(ModelSpec, ABC):
    """A model that is run, rather than read from a file of embeddings.

    Attributes:
        fix: How a user supplies the weights. It ends every message about them.
        runs_own_code: Whether it is the user's code, which may read its files at any time, and may write to them.
        precision: Of the image tower. `auto` is float32 on a CPU, and half precision on a GPU.
        decoder: `auto` is `pil` on a CPU. On a GPU it is the quickest one that gives the same vectors.
        preprocess: What to change in the model's own preprocessing.
    """

    fix: ClassVar[str]
    runs_own_code: ClassVar[bool] = False

    precision: Annotated[str, one_of(("auto", *PRECISIONS), _SHORT_PRECISIONS)] = "auto"
    decoder: Annotated[str, one_of(("auto", "pil", "uint8"))] = "auto"
    preprocess: PreprocessOverride = PreprocessOverride()

    def modes(self) -> tuple[Mode, ...]:
        """Return every mode that the model may run in, from the most exact to the least. The first runs anywhere."""
        precisions = PRECISIONS if self.precision == "auto" else (self.precision,)
        decoders = DECODERS if self.decoder == "auto" else (self.decoder,)
        return tuple(Mode(precision, decoder) for precision in precisions for decoder in decoders)

    def identify(self, lookup: Lookup) -> Weights:
        """Find the weights, without loading them.

        Raises:
            WeightsError: If they cannot be found.
        """
        digest = cache(lookup.digest)  # one answer for each file, even if it is being rewritten
        with self._offering_fix():
            weights = self._identify(replace(lookup, digest=digest))
        return replace(weights, digests={name: digest(path) for name, path in weights.files.items()})

    def outlook(self, lookup: Lookup) -> Outlook:
        """Say what the model will download and what it costs. Small files may be downloaded for that, but no weights.

        Raises:
            WeightsError: If such a file cannot be had.
        """
        with self._offering_fix():
            return self._outlook(lookup)

    def load(self, weights: Weights, device: device) -> Encoder:
        """Load the weights that `identify` found.

        Raises:
            WeightsError: If they cannot be had, do not fit the model, or have changed since.
        """
        digests = {weights.files[name]: digest for name, digest in weights.digests.items()}
        guard = FileGuard(digests, spare_own_writes=self.runs_own_code)
        try:
            with self._offering_fix():
                encoder = self._load(weights, device)
        except Exception:
            guard.check()  # a file that is half written explains any error
            raise
        if self.runs_own_code:
            encoder.guard = guard
        else:
            guard.check()
        if changes := self.preprocess.changes():
            encoder.override(changes)
        encoder.rendering = self.preprocess.rendering()
        return encoder

    def concerns(self, weights: Weights, modules: Collection[str]) -> Iterator[str]:
        """Yield warnings, in words that follow the model's name, once loading it has imported these `modules`."""
        yield from ()

    @abstractmethod
    def guess_traits(self) -> Traits:
        """What the model's name suggests, for a plan that is made without its weights."""

    def _outlook(self, lookup: Lookup) -> Outlook:
        return Outlook()

    @abstractmethod
    def _identify(self, lookup: Lookup) -> Weights: ...

    @abstractmethod
    def _load(self, weights: Weights, device: device) -> Encoder: ...

    @contextmanager
    def _offering_fix(self) -> Iterator[None]:
        try:
            yield
        except WeightsError as error:
            raise type(error)(f"{str(error).removesuffix('.')}. {self.fix}") from error


def _weights_source(text: str, info: ValidationInfo) -> str:
    if not (expanded := expand(text).strip()).startswith((HUB_SCHEME, "http://", "https://")):
        return str(locate(text, info))
    if not HUB_ADDRESS.fullmatch(expanded):
        raise ValueError(f"expected a file's path, or {HUB_SCHEME}owner/repository/file, but found {expanded!r}")
    return expanded


def name_or_path(text: str, info: ValidationInfo) -> str:
    """A name as it is, and a file or a folder as an absolute path."""
    path, name = locate(text, info), expand(text).strip()
    if name.startswith(HUB_SCHEME):
        return _weights_source(text, info)
    looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(_WEIGHTS_SUFFIXES)
    return str(path) if looks_like_path or os.path.exists(path) else name  # noqa: PTH110 - Path's own may raise


# An absolute path, or an address on the hub.
WeightsSource = Annotated[str, AfterValidator(_weights_source)]
NameOrPath = Annotated[str, AfterValidator(name_or_path)]
