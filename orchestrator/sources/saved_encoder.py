"""Recording in a fitted file which encoder it was fitted with, and finding exactly that encoder again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.cache.keys import digest_of, read_checked_json, write_checked_json
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, model_key
from orchestrator.sweepfile.document import SweepDocument, apply_override
from orchestrator.sweepfile.load import validate
from tasks.encoders.base import EncoderSpec, Lookup, ModelSpec, Weights
from tasks.encoders.plugin import PluginSpec
from tasks.errors import InputError, WeightsError
from tasks.migration import identity_as_fitted


def describe_encoder(spec: ModelSpec, source: Source) -> dict[str, Any]:
    """Return the JSON values that identify an encoder in a fitted file.

    A plug-in's folder is recorded in the user's cache instead, because a fitted file must not choose what code runs.
    """
    described = {"spec": spec.definition(), **source.describe()}
    if key := source.model_key():
        described["key"] = key
    if isinstance(source, EncodedSource):
        if fingerprint := source.cached.fingerprint():
            described["probe"] = fingerprint
        if pixel_range := described.get("pixel_range"):  # new images must be scaled as the training images were
            described["spec"].setdefault("preprocess", {})["pixel_range"] = pixel_range
        if "commit" in source.weights.identity:
            described["spec"]["revision"] = source.weights.identity["commit"]
        if source.weights.identity.get("pooling") == "auto":
            described["spec"]["pooling"] = "auto"
        if isinstance(spec, PluginSpec):
            write_checked_json(_note_path(described["key"], described["spec"]["encoder"]), str(spec.folder))
    return described


def find_encoder(
    file: Path, described: Mapping[str, Any], cache: Cache, overrides: Sequence[str], plugins: Path | None
) -> tuple[EncoderSpec, Weights]:
    """Return the spec and the weights of the encoder that the fitted `file` was made with.

    Args:
        file: The fitted file, for error messages.
        described: The values that `describe_encoder` returned for the file.
        cache: The cache of file hashes and downloads.
        overrides: `KEY=VALUE` changes to the encoder's spec.
        plugins: The folder of the encoder's plug-in. The default is the folder that `describe_encoder` recorded.

    Raises:
        InputError: If the encoder cannot be found, or its weights, code or preprocessing differ.
    """
    if "key" not in described or described["spec"]["encoder"] == "precomputed" or "${" in json.dumps(described["spec"]):
        raise InputError(
            f"{file} names no encoder that can be run. Give an .npz file of embeddings in place of images."
        )
    code = plugins or Path(read_checked_json(_note_path(described["key"], described["spec"]["encoder"])) or "")
    datasets = {"none": {"format": "shapes"}}
    # In a fitted file, a backbone's pooling is the class token unless it is named.
    entry = ({"pooling": "cls"} if described["spec"]["encoder"] == "transformers" else {}) | described["spec"]
    document = SweepDocument(file, {"models": {"encoder": entry}, "datasets": datasets})
    for option in overrides:
        apply_override(document, f"models.encoder.{option}")
    spec = validate(document, Path.cwd(), code.absolute()).models["encoder"]
    if isinstance(spec, PluginSpec) and not (plugins or code.is_absolute()):
        raise InputError(
            f"{file} needs the plug-in {spec.encoder}. If you trust that code, name its folder with --plugins."
        )
    if not isinstance(spec, EncoderSpec):
        raise InputError(f"{file} names no encoder that can be run.")
    try:
        weights = spec.identify(Lookup(cache.file_digest, cache.downloads, online=True))
    except WeightsError as error:
        raise InputError(f"{file}: {error} Here, that is --set KEY=VALUE.") from None
    if described["key"] != model_key(
        spec, identity_as_fitted(described, weights.identity, getattr(spec, "options", {}))
    ):
        advice = "Point --set at the same ones, or fit again."
        if isinstance(spec, PluginSpec):
            advice += " A folder that the plug-in writes into must be listed under `unhashed`."
        raise InputError(
            f"{file} was fitted with other weights, code or preprocessing ({described['revision']}) than are here "
            f"({weights.revision}). {advice}"
        )
    return spec, weights


def note_method_folder(plugin: Mapping[str, Any], folder: Path) -> None:
    """Record in the user's cache where the code of a fitted method of theirs lies."""
    write_checked_json(_note_path(plugin["digest"], plugin["reference"]), str(folder))


def noted_method_folder(plugin: Mapping[str, Any]) -> Path | None:
    """Return the folder that `note_method_folder` recorded for the entry `plugin` of a fitted file, if any."""
    folder = read_checked_json(_note_path(plugin["digest"], plugin["reference"]))
    return Path(folder) if folder else None


def _note_path(key: str, reference: str) -> Path:
    """Return the path of the cache file that records the folder of a plug-in."""
    return Cache(cache_folder()).plugins / digest_of([key, reference])[:32]
