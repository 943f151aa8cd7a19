"""Applies `--set key=value`, which changes a sweep file's values from the command line."""

import os
from pathlib import Path
from typing import Any

from orchestrator.sweepfile.document import SweepDocument, parse_document
from tasks.errors import InputError, suggest
from tasks.spec import Unquoted

_SECTIONS = ("models", "datasets", "experiments")
_PATH_KEYS = ("path", "images", "name", "checkpoint", "pretrained", "projection", "text_name", "text_pretrained")


def apply_override(document: SweepDocument, option: str) -> None:
    """Apply one `KEY=VALUE` option to the document, in place.

    The key is a dotted path, such as `models.m.name`. The value is YAML, and an empty value restores the default.

    Raises:
        InputError: If the option is malformed, or reaches into a model, dataset or experiment that is not there.
    """
    key, equals, text = option.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {option}: expected KEY=VALUE, as in --set datasets.mine.path=/data/labels.csv")
    holder, place, rest = document.data, list[str](), key.strip()
    while True:
        # A name may itself contain dots, so take the longest existing key that matches.
        known = [name for name in holder if rest == name or rest.startswith(f"{name}.")]
        place.append(step := max(known, key=len, default=rest.partition(".")[0]))
        if not (rest := rest[len(step) + 1 :]):
            break
        if not known and holder and len(place) == 2 and place[0] in _SECTIONS:
            raise InputError(f"--set {option}: {step!r} is not one of the sweep's {place[0]}. {suggest(step, holder)}")
        if not isinstance(holder.get(step), dict):
            holder[step] = {}
        holder = holder[step]
    value = _value(option, text.strip())
    holder[step] = _resolve_paths(step, value) if place[0] in _SECTIONS[:2] else value
    document.overrides.append(option)
    document.overridden[tuple(place)] = f"--set {option}"


def _value(option: str, text: str) -> Any:
    """Parse an option's value: as YAML if it is a list, a mapping or quoted, and otherwise as plain text."""
    if text in ("", "null", "~"):
        return None
    is_yaml = text[0] + text[-1] in ("[]", '""', "''") or (text[0] + text[-1] == "{}" and (":" in text or text == "{}"))
    return parse_document(Path(f"--set {option}"), text).data if is_yaml else Unquoted(text)


def _resolve_paths(key: str, value: Any) -> Any:
    """Make the paths in an option's value absolute if they exist relative to the current folder.

    Someone who types a path in a shell means the current folder. Any other relative path starts at the sweep file's
    folder, like the paths in the file itself.
    """
    if isinstance(value, dict):
        return {name: _resolve_paths(name, inner) for name, inner in value.items()}
    if key in _PATH_KEYS and isinstance(value, str) and os.path.exists(value.partition("{dataset}")[0]):  # noqa: PTH110
        return str(Path(value).absolute())
    return value
