"""Reading open_clip's tables of architectures and of published weights, without importing torch."""

import importlib
import importlib.util
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tasks.errors import WeightsError, suggest

CONFIG = "open_clip_config.json"
PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")


def architectures() -> dict[str, Path]:
    """Return the configuration file of each of open_clip's built-in architectures, by name."""
    return {path.stem: path for path in sorted((_library() / "model_configs").glob("*.json"))}


def tags_of(architecture: str) -> list[str]:
    """Return the tags of an architecture's published weights."""
    return _pretrained().list_pretrained_tags_by_model(architecture)


def usual_preprocess(architecture: str) -> tuple[dict[str, Any], list[str]]:
    """Return the commonest preprocessing of an architecture's published weights, and the keys on which some differ.

    Entries that have open_clip's default values are left out.
    """
    defaults = _pretrained()._pcfg()
    tags = [defaults | about_tag(architecture, tag) for tag in tags_of(architecture)] or [defaults]
    recipes = Counter(tuple(tag[key] for key in PREPROCESS_KEYS) for tag in tags)
    usual = dict(zip(PREPROCESS_KEYS, recipes.most_common(1)[0][0], strict=True))
    disputed = [key for key in usual if any(tag[key] != usual[key] for tag in tags)]
    return {key: value for key, value in usual.items() if value != defaults[key]}, disputed


def about_tag(architecture: str, tag: str) -> dict[str, Any]:
    """Return where the weights with a tag are, and the activation and the preprocessing that they need."""
    if about := _pretrained().get_pretrained_cfg(architecture, tag):
        return about
    raise WeightsError(f"{architecture} has no weights tagged {tag!r}. {suggest(tag, tags_of(architecture))}")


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
