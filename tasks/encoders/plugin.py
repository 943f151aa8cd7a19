"""A user's own encoder, as `encoder: module:Class`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr, ValidationInfo, field_validator

from tasks.catalog import GEOMETRIES
from tasks.encoders.base import EncoderSpec, Lookup, Traits, Weights
from tasks.errors import InputError, suggest
from tasks.plugins import describe, import_class
from tasks.spec import expand, locate, typed

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.base import Encoder

_CODE = "code/"


class PluginSpec(EncoderSpec):
    """A class that is made as `Class(device, **options)`. An option that names a file counts by its content."""

    fix = "The manual's page on encoders gives the protocol."

    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    _folder: Path = PrivateAttr()

    @field_validator("options")
    @classmethod
    def _type_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        def value(given: Any) -> Any:
            if not isinstance(given, str) or not given.strip():
                return given
            return locate(given, info) if os.path.isfile(locate(given, info)) else expand(given)  # noqa: PTH113

        return {name: value(typed(given)) for name, given in options.items()}

    def model_post_init(self, context: Any) -> None:
        self._folder = (context or {}).get("code", Path.cwd())

    @property
    def folder(self) -> Path:
        """Where its module lies, unless that is installed."""
        return self._folder

    def guess_traits(self) -> Traits:
        return Traits("euclidean", has_text=True)

    def _identify(self, lookup: Lookup) -> Weights:
        found = describe(self.encoder, self._folder)
        if not found.attributes.get("encode_images"):
            raise InputError(f"the plug-in {self.encoder} has no method `encode_images`. {self.fix}")
        if (geometry := found.attributes.get("geometry", "euclidean")) not in GEOMETRIES:
            raise InputError(
                f"the plug-in {self.encoder} has an unknown `geometry`. {suggest(str(geometry), GEOMETRIES)}"
            )
        files = {_CODE + name: path for name, path in found.files.items()}
        files |= {_option_file(name, path): path for name, path in self.options.items() if isinstance(path, Path)}
        digests = {name: lookup.digest(path) for name, path in files.items()}
        options = {name: value for name, value in self.options.items() if not isinstance(value, Path)}
        revision = ", ".join(f"{Path(name).name} sha256:{digest}" for name, digest in digests.items())
        traits = Traits(geometry, has_text=bool(found.attributes.get("encode_texts")))
        return Weights({"files": digests, "options": options}, revision, traits, files)

    def _load(self, weights: Weights, device: device) -> Encoder:
        from tasks.encoders.models.plugin import Plugin

        name, file = next((name, file) for name, file in weights.files.items() if self._defines(name))
        made = import_class(self.encoder, file.parents[name.count("/") - 1])
        paths = {n: weights.files[_option_file(n, path)] for n, path in self.options.items() if isinstance(path, Path)}
        return Plugin(made, self.options | paths, weights.traits.geometry == "hyperbolic", device)

    def _defines(self, name: str) -> bool:
        module = _CODE + self.encoder.partition(":")[0].replace(".", "/")
        return name in (f"{module}.py", f"{module}/__init__.py")


def _option_file(name: str, path: Path) -> str:
    return f"options/{name.encode().hex()}{path.suffix}"
