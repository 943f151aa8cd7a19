"""The base classes of a sweep file's model entries, and the records that describe a model before it is loaded."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from tasks.account import Item
from tasks.atomic import file_name
from tasks.checkpoints.guard import FileGuard
from tasks.checkpoints.hub import HUB_ADDRESS, HUB_SCHEME, WEIGHTS_SUFFIXES, HubFile
from tasks.encoders.interface import PRECISIONS
from tasks.errors import WeightsError
from tasks.images.decoding import WHITE, PixelRange, Rendering
from tasks.images.preprocess import ESSENTIALS, INTERPOLATIONS
from tasks.spec import NamedSpec, Spec, SweepPath, expand, locate, one_of

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.base import Encoder

Side = Annotated[int, Field(ge=1, le=4096)]
Mean = Annotated[float, Field(ge=0, le=1)]
Deviation = Annotated[float, Field(gt=0, le=1)]

ADAPTER_REFUSAL = (
    "has an adapter, which orch does not apply to the weights. Merge it with peft's `merge_and_unload` and save the "
    "result in a folder of its own; or, for the base model, move the adapter away"
)
_SHORT_PRECISIONS = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Traits:
    """The facts about a model that planning needs.

    Attributes:
        geometry: The model's native geometry.
        has_text: Whether the model embeds prompts.
        zero_shot: What zero-shot scores are computed from. `vectors` means the images' embeddings. `patches` means
            patch features, which need the loaded model. `lost` means that patch features are needed but unavailable,
            because the embeddings come from a file.
        lower_case: Whether prompts must be put in lower case, because the model's tokenizer does not do so.
        layers: The numbers of the inner layers whose vectors the model offers, in ascending order.
        has_vectors: Whether the model gives embeddings at all. One that does not is a file of scores.
    """

    geometry: str
    has_text: bool
    zero_shot: Literal["vectors", "patches", "lost"] = "vectors"
    lower_case: bool = False
    layers: tuple[int, ...] = ()
    has_vectors: bool = True


@dataclass(frozen=True)
class Weights:
    """An exact description of a model's weights.

    Attributes:
        identity: Everything about the weights that determines the embeddings, as JSON values. It has no model names or
            local paths.
        revision: The weights' commit or content hash, for the run's record.
        traits: The model's traits, as read from its files.
        files: Every file that loading reads, keyed by a relative path at which a copy of the file could be stored.
        warnings: Messages about anything that had to be assumed.
        account: Which files of weights in the model's folder are read, and which are not; and any doubt about
            them, which stops a sweep. A fitted file has none, as it records how its model was run.
        digests: The hash of each of `files`, as it went into the identity.
        concerns: The warnings that loading them has given in this process, as of tensors that no vector depends on.
    """

    identity: Mapping[str, Any]
    revision: str
    traits: Traits
    files: Mapping[str, Path] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    account: Sequence[Item] = ()
    concerns: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Lookup:
    """What a spec needs in order to find and identify its weights.

    Attributes:
        digest: A function that returns a file's content hash.
        downloads: The folder for files that do not come from a model hub.
        online: Whether anything may be downloaded.
    """

    digest: Callable[[Path], str]
    downloads: Path
    online: bool


def _per_channel(given: Any) -> Any:
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3:
        raise ValueError("expected one number, or three for red, green and blue")
    return values


def _two_ends(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("expected the values for black and for white, as in [0, 4095]")
    return given


class PreprocessOverride(Spec):
    """A model's key `preprocess`, which overrides fields of its `Preprocess` and `Rendering`. None keeps its own."""

    resize: Side | None = None
    squash: bool | None = None
    crop: Side | None = None
    mean: Annotated[tuple[Mean, ...], BeforeValidator(_per_channel)] | None = None
    std: Annotated[tuple[Deviation, ...], BeforeValidator(_per_channel)] | None = None
    interpolation: Annotated[str, one_of(INTERPOLATIONS)] | None = None
    as_stored: bool | None = None
    background: Annotated[tuple[Mean, ...], BeforeValidator(_per_channel)] | None = None
    pixel_range: Annotated[tuple[float, float], BeforeValidator(_two_ends)] | None = None

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.resize and self.crop and self.crop > self.resize:
            raise ValueError(f"`crop` ({self.crop}) cannot be larger than `resize` ({self.resize})")
        if self.as_stored and self.background:
            raise ValueError("`as_stored` ignores transparency, so `background` does nothing. Delete one")
        if self.as_stored and self.pixel_range:
            raise ValueError("`as_stored` scales an image by its type, so `pixel_range` does nothing. Delete one")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` must go from a lower value to a higher one, as in [0, 4095]")
        return self

    @property
    def is_whole(self) -> bool:
        """Whether it sets both sizes and both statistics, in place of the model's own."""
        return self.changes().keys() >= set(ESSENTIALS)

    def changes(self) -> dict[str, Any]:
        """Return the fields of `Preprocess` that the user set, with their values."""
        return self.model_dump(exclude_none=True, exclude={"as_stored", "background", "pixel_range"})

    def rendering(self) -> Rendering:
        """Return the settings that turn image files into the RGB pictures that preprocessing starts from."""
        pixel_range = PixelRange(*self.pixel_range) if self.pixel_range else None
        return Rendering(bool(self.as_stored), self.background or WHITE, pixel_range)


class ModelSpec(NamedSpec):
    """A model's entry in a sweep file.

    Attributes:
        encoder: The kind of model.
        layers: The numbers of the blocks, from 1, whose vectors cells may be fitted on.
    """

    encoder: str
    layers: Annotated[
        tuple[Annotated[int, Field(ge=1, le=9999)], ...],
        BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
        AfterValidator(lambda numbers: tuple(sorted(set(numbers)))),
    ] = ()


class FileSpec(ModelSpec):
    """The entry of a model whose output is in the file at `path`, where `{dataset}` stands for the dataset's name."""

    path: SweepPath

    def path_for(self, dataset: str) -> Path:
        """Return the path of one dataset's file."""
        plain, safe = (Path(str(self.path).replace("{dataset}", name)) for name in (dataset, file_name(dataset)))
        return safe if safe != plain and os.path.isfile(safe) else plain  # noqa: PTH113


class EncoderSpec(ModelSpec, ABC):
    """The entry of a model that orch runs, as opposed to embeddings that are read from a file.

    Attributes:
        fix: Advice on how to supply the weights. It is appended to every error message about the weights.
        runs_own_code: Whether the model is the user's code, which may read its files at any time and may write to them.
        module: The module whose `load(spec, weights, device)` returns the `Encoder`. Importing it takes seconds, so an
            actor may do so in advance.
        precision: The precision of the image tower. `auto` is float32 on a CPU, and float16 on a GPU.
        decoder: `uint8` resizes images with torch's quick filter. Otherwise the pixels are exactly the model's own.
        preprocess: What to change in the model's own preprocessing.
    """

    fix: ClassVar[str]
    module: ClassVar[str]
    runs_own_code: ClassVar[bool] = False

    precision: Annotated[str, one_of(("auto", *PRECISIONS), _SHORT_PRECISIONS)] = "auto"
    decoder: Annotated[str, one_of(("auto", "pil", "uint8"))] = "auto"
    preprocess: PreprocessOverride = PreprocessOverride()

    def identify(self, lookup: Lookup) -> Weights:
        """Find the weights, without loading them.

        Raises:
            WeightsError: If the weights cannot be found.
        """
        digest = cache(lookup.digest)  # hash each file once, so that its hash is consistent even during a rewrite
        with self._appending_fix():
            weights = self._identify(replace(lookup, digest=digest))
            for folder in () if self.runs_own_code else {path.parent for path in weights.files.values()}:
                if (folder / "adapter_config.json").exists() or any(folder.glob("adapter_model.*")):
                    raise WeightsError(f"{folder} {ADAPTER_REFUSAL}")
        digests = {name: digest(path) for name, path in weights.files.items()}
        return replace(weights, digests=digests, traits=replace(weights.traits, layers=self.layers))

    def hub_files(self, lookup: Lookup) -> list[HubFile]:
        """Return the model's files of weights that are on the Hub. This may download small files, but no weights.

        Raises:
            WeightsError: If one of those small files cannot be obtained.
        """
        return []

    def load(self, weights: Weights, device: device) -> Encoder:
        """Load the weights that `identify` found.

        Raises:
            WeightsError: If the weights are unavailable, do not fit the model, or have changed since `identify`.
        """
        digests = {weights.files[name]: digest for name, digest in weights.digests.items()}
        guard = FileGuard(digests, spare_own_writes=self.runs_own_code)
        try:
            with self._appending_fix():
                encoder: Encoder = import_module(self.module).load(self, weights, device)
        finally:
            guard.check()  # if a file was being overwritten, that is the cause of any other error
        encoder.guard = guard if self.runs_own_code else FileGuard({})
        encoder.has_text, encoder.concerns = weights.traits.has_text, weights.concerns
        encoder.configure(self.preprocess.changes(), self.layers)
        return encoder

    def size(self, weights: Weights) -> float:
        """Return the bytes of the files that loading reads, or infinity if that cannot be told."""
        return sum(path.stat().st_size if path.exists() else math.inf for path in weights.files.values())

    def concerns(self, weights: Weights, modules: Collection[str]) -> Iterator[str]:
        """Yield warnings about the loaded model. Each completes a sentence that starts with the model's name.

        `modules` are the names of the modules that were imported while the model was loading.
        """
        yield from dict.fromkeys(weights.concerns)

    @abstractmethod
    def guess_traits(self) -> Traits:
        """Guess the model's traits from its name, for a plan that is made without the weights."""

    @abstractmethod
    def _identify(self, lookup: Lookup) -> Weights: ...

    @contextmanager
    def _appending_fix(self) -> Iterator[None]:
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
    """Return an absolute path if `text` looks like a local file or folder, and otherwise the name itself."""
    path, name = locate(text, info), expand(text).strip()
    if name.startswith(HUB_SCHEME):
        return _weights_source(text, info)
    looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(WEIGHTS_SUFFIXES)
    return str(path) if looks_like_path or os.path.exists(path) else name  # noqa: PTH110 - Path's own may raise


# An absolute path, or an address on the hub.
WeightsSource = Annotated[str, AfterValidator(_weights_source)]
NameOrPath = Annotated[str, AfterValidator(name_or_path)]
