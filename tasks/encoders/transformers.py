"""The `transformers` encoder: vision backbones from the Hugging Face Hub or a folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, ValidationInfo

from tasks.encoders.base import EncoderSpec, Lookup, Traits, Weights
from tasks.encoders.hub import commit_of, hub_file
from tasks.encoders.interface import Encoder
from tasks.errors import WeightsError
from tasks.spec import expand, locate, one_of

if TYPE_CHECKING:
    from torch import device

_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")
FIX = "To use a copy of your own, set `name` to a folder written by `save_pretrained`."


def _repository_or_folder(name: str, info: ValidationInfo) -> str:
    """A hub repository's name as it is, and a folder as an absolute path."""
    folder, name = locate(name, info), expand(name)
    is_path = os.path.exists(folder) or name.startswith((".", "/", "~")) or name.count("/") > 1  # noqa: PTH110
    return str(folder) if is_path else name


class TransformersSpec(EncoderSpec):
    """A repository or folder `name`. A repository stays at the commit that was first downloaded, or at `revision`."""

    name: Annotated[str, AfterValidator(_repository_or_folder)]
    revision: str | None = None
    pooling: Annotated[str, one_of(("cls", "patch_mean"))] = "cls"

    @property
    def folder(self) -> Path | None:
        """The model's folder, unless it is on the hub."""
        return Path(self.name) if Path(self.name).is_absolute() else None

    def identify(self, lookup: Lookup) -> Weights:
        if self.folder is None:
            try:
                commit = commit_of(hub_file(self.name, "config.json", self.revision, online=lookup.online))
            except WeightsError as error:
                raise WeightsError(f"{error}. {FIX}") from error
            return Weights({"commit": commit, "pooling": self.pooling}, commit)
        if not (self.folder / "config.json").is_file():
            raise WeightsError(f"{self.folder} is not a model's folder: it has no config.json. {FIX}")
        files = {f.name: lookup.digest(f) for f in sorted(self.folder.iterdir()) if f.suffix in _MODEL_FILES}
        revision = ", ".join(f"{name} sha256:{digest}" for name, digest in files.items() if not name.endswith(".json"))
        return Weights({"files": files, "pooling": self.pooling}, revision)

    def traits(self) -> Traits:
        return Traits("euclidean", has_text=False)

    def load(self, weights: Weights, device: device) -> Encoder:
        from tasks.encoders.backbone import Backbone

        return Backbone(self.name, weights.identity.get("commit"), self.pooling, device)
