"""Finding an open_clip model's architecture and weights, without importing torch."""

import importlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tasks.checkpoints.contents import read_config, tensor_shapes
from tasks.checkpoints.hub import HUB_SCHEME, HubFile, hub_file_at, weights_file
from tasks.errors import WeightsError, suggest

CONFIG = "open_clip_config.json"
HUB_PREFIX = "hf-hub:"

_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")
_QUICK_SUFFIX = "-quickgelu"


@dataclass(frozen=True)
class Found:
    """The weights and the configuration of an open_clip model.

    Attributes:
        file: The file of weights.
        architecture: open_clip's `model_cfg`, with the `quick_gelu` that the weights need.
        preprocess: The entries of open_clip's `preprocess_cfg` that override its defaults.
        assumed_gelu: Whether plain GELU was assumed. This happens if the architecture is published with both
            activations and nothing says which one these weights need.
        disputed: The entries of `preprocess` on which the architecture's published weights differ, if it had to be
            taken from those.
    """

    file: Path
    architecture: Mapping[str, Any]
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    assumed_gelu: bool = False
    disputed: Sequence[str] = ()


def architectures() -> dict[str, Path]:
    """Return the configuration file of each of open_clip's built-in architectures, by name."""
    return {path.stem: path for path in sorted((_library() / "model_configs").glob("*.json"))}


def tags_of(architecture: str) -> list[str]:
    """Return the tags of an architecture's published weights."""
    return _pretrained().list_pretrained_tags_by_model(architecture)


def find(name: str, pretrained: str | None, quick_gelu: bool | None, *, online: bool) -> Found:
    """Find a model's weights and configuration, downloading them if necessary.

    Args:
        name: An architecture, a folder's absolute path, or `hf-hub:owner/repository`.
        pretrained: A tag, or a file as `weights_file` takes it. A folder or a repository needs none.
        quick_gelu: Whether to use QuickGELU, if the name, the tag and any configuration beside the file do not say.
        online: Whether anything may be downloaded.

    Raises:
        WeightsError: If the model cannot be found or its activation is contradicted. The message gives only the cause.
    """
    is_file = pretrained is not None and pretrained.startswith(("/", HUB_SCHEME))
    file = weights_file(pretrained, online=online) if pretrained and is_file else None
    known: bool | None = None
    disputed: list[str] = []
    if name in architectures():
        architecture = read_config(architectures()[name])
        if file is None:
            about = _tag(name, str(pretrained))
            file = _tagged_weights(about).get(online=online)
            known = about.get("quick_gelu", False)
        elif file.with_name(CONFIG).is_file() and (file.name in _WEIGHTS or _describes(file, architecture)):
            beside, about = _read_model_and_preprocess(file.with_name(CONFIG))
            known = beside.get("quick_gelu", False)
        else:
            about, disputed = _usual_preprocess(name)
        stated = architecture.get("quick_gelu", quick_gelu)
    else:
        if name.startswith(HUB_PREFIX):
            config = HubFile(name.removeprefix(HUB_PREFIX), (CONFIG,)).get(online=online)
            file = file or HubFile(name.removeprefix(HUB_PREFIX), _WEIGHTS).get(online=online)
        else:
            config = Path(name, CONFIG)
        architecture, about = _read_model_and_preprocess(config)
        file = file or _weights_in(config.parent)
        known, stated = architecture.get("quick_gelu", False), quick_gelu
    if len({choice for choice in (known, stated, quick_gelu) if choice is not None}) > 1:
        needed = "QuickGELU" if (stated if known is None else known) else "plain GELU"
        raise WeightsError(f"these weights need {needed}, but `name` or `quick_gelu` asks for the other")
    tensor_shapes(file)
    return Found(
        file,
        architecture | {"quick_gelu": bool(known or stated)},
        {key: about[key] for key in _PREPROCESS_KEYS if about.get(key) is not None},
        assumed_gelu=known is None and stated is None and name + _QUICK_SUFFIX in architectures(),
        disputed=disputed,
    )


def preview(name: str, pretrained: str | None, *, online: bool) -> tuple[Mapping[str, Any], HubFile | None]:
    """Return the model's architecture, and its file of weights if that is on the Hub. No weights are downloaded."""
    is_file = pretrained is not None and pretrained.startswith(("/", HUB_SCHEME))
    given = hub_file_at(pretrained or "")
    if name in architectures():
        return read_config(architectures()[name]), given if is_file else _tagged_weights(_tag(name, str(pretrained)))
    if name.startswith(HUB_PREFIX):
        repository = name.removeprefix(HUB_PREFIX)
        config = HubFile(repository, (CONFIG,)).get(online=online)
        return _read_model_and_preprocess(config)[0], given if is_file else HubFile(repository, _WEIGHTS)
    return _read_model_and_preprocess(Path(name, CONFIG))[0], given


def _describes(file: Path, architecture: Mapping[str, Any]) -> bool:
    """Return whether the configuration beside a file of weights is of this architecture, and not another model's."""
    beside, _ = _read_model_and_preprocess(file.with_name(CONFIG))
    sizes = ("image_size", "layers", "width", "patch_size", "timm_model_name")
    ours, theirs = (each.get("vision_cfg", {}) for each in (architecture, beside))
    return all(ours[key] == theirs[key] for key in sizes if key in ours and key in theirs)


def _usual_preprocess(architecture: str) -> tuple[dict[str, Any], list[str]]:
    """Return the commonest preprocessing of an architecture's published weights, and the keys on which some differ.

    Entries that have open_clip's default values are left out.
    """
    defaults = _pretrained()._pcfg()
    tags = [defaults | _tag(architecture, tag) for tag in tags_of(architecture)] or [defaults]
    recipes = Counter(tuple(tag[key] for key in _PREPROCESS_KEYS) for tag in tags)
    usual = dict(zip(_PREPROCESS_KEYS, recipes.most_common(1)[0][0], strict=True))
    disputed = [key for key in usual if any(tag[key] != usual[key] for tag in tags)]
    return {key: value for key, value in usual.items() if value != defaults[key]}, disputed


def _tag(architecture: str, tag: str) -> dict[str, Any]:
    if about := _pretrained().get_pretrained_cfg(architecture, tag):
        return about
    raise WeightsError(f"{architecture} has no weights tagged {tag!r}. {suggest(tag, tags_of(architecture))}")


def _tagged_weights(about: Mapping[str, Any]) -> HubFile:
    repository, _, own_name = about["hf_hub"].rpartition("/")
    return HubFile(repository, (own_name,) if own_name else _WEIGHTS)


def _read_model_and_preprocess(config: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    described = read_config(config)
    if not isinstance(described.get("model_cfg"), dict):
        raise WeightsError(f"{config} has no `model_cfg`")
    return described["model_cfg"], described.get("preprocess_cfg") or {}


def _weights_in(folder: Path) -> Path:
    usual = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
    others = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pt", ".pth")]
    if not usual and len(others) != 1:
        raise WeightsError(f"{folder} has no {_WEIGHTS[0]}")
    return (usual or others)[0]


def _library() -> Path:
    spec = importlib.util.find_spec("open_clip")
    assert spec and spec.origin, "open_clip is not installed"
    return Path(spec.origin).parent


@cache
def _pretrained() -> ModuleType:
    """Import open_clip's `pretrained` module, which holds the table of tags, without importing torch.

    The module does not need torch but open_clip's `__init__` does, so it is imported under another package name.
    """
    package = sys.modules["_open_clip_tables"] = ModuleType("_open_clip_tables")
    package.__path__ = [str(_library())]
    return importlib.import_module("_open_clip_tables.pretrained")
