"""Parses a YAML file and its `--set` options into plain data, and keeps each value's line for error messages.

Every scalar stays text, and the schema decides what it means. So `no`, `007` and `1e-2` are never mistaken for
something else, and no YAML tag ever constructs an object.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from tasks.errors import InputError, suggest
from tasks.spec import Unquoted
from tasks.textfile import read_text, require_file

# The keys and list indices that lead to a value, such as ("models", "clip", "name").
Place = tuple[str | int, ...]

MAX_BYTES = 1 << 19
MAX_VALUES = 200_000
MAX_DEPTH = 30
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|timestamp|merge|value)")
_SECTIONS = ("models", "datasets", "experiments")
_PATH_KEYS = ("path", "images", "name", "checkpoint", "pretrained", "projection", "text_name", "text_pretrained")


@dataclass
class SweepDocument:
    """A parsed sweep file that has not been validated yet.

    Attributes:
        path: The file's path, as messages name it.
        data: The file's content as dicts, lists, strings and None.
        text: The file's text. For a sweep that was given as `data`, that as YAML.
        overrides: The `--set` options that have been applied to `data`, in order.
        overridden: For each place that `--set` changed, the option that changed it.
        warnings: Warnings about how the file was read.
    """

    path: Path
    data: Any = None
    text: str = ""
    overrides: list[str] = field(default_factory=list)
    overridden: dict[Place, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    _lines: dict[Place, int] = field(default_factory=dict)
    _values: int = 0

    def __post_init__(self) -> None:
        self.text = self.text or yaml.dump(self.data, sort_keys=False, allow_unicode=True)

    def where(self, place: Place) -> str:
        """Return the start of a message about `place`: its file, line and keys, or the `--set` option that set it."""
        for start, option in reversed(self.overridden.items()):
            if (
                place
                and place[: len(start)] == start[: len(place)]
                and (len(place) >= len(start) or place not in self._lines)
            ):
                return option
        known = next((place[:end] for end in range(len(place), 0, -1) if place[:end] in self._lines), None)
        keys = ".".join(step for step in place if isinstance(step, str))
        return f"{self.path}{f', line {self._lines[known]}' if known else ''}{f' ({keys})' if keys else ''}"

    def _convert(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        """Convert a YAML node to plain data, recording line numbers and enforcing the limits on size and depth."""
        self._values += 1 + len(node.value) // 64  # long values count extra, because every YAML alias copies them
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise InputError(
                f"{self.where(place[:3])}: a sweep file may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep. "
                "Does an alias refer to itself?"
            )
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise InputError(f"{self.where(place)}: the YAML tag {node.tag!r} is not allowed. Write a plain value.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            self._lines.update({(*place, n): item.start_mark.line + 1 for n, item in enumerate(node.value)})
            return [self._convert(item, (*place, n), depth + 1) for n, item in enumerate(node.value)]
        return self._convert_mapping(node, place, depth)

    def _convert_mapping(self, node: yaml.Node, place: Place, depth: int) -> dict[str, Any]:
        """Convert a YAML mapping to a dict, applying `<<` merges and refusing duplicate keys."""
        inherited: dict[str, Any] = {}
        written: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self.path}, line {line}: a key must be plain text. Put it in quotes.")
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise InputError(f"{self.path}, line {line}: `<<` takes a mapping, as in `<<: *defaults`.")
                    inherited = self._convert(source, place, depth + 1) | inherited
                continue
            self._lines[*place, key.value] = line
            if key.value in written:
                raise InputError(
                    f"{self.where((*place, key.value))}: duplicate key {key.value!r}, first given on line "
                    f"{lines[key.value]}. Rename or delete one of them."
                )
            lines[key.value] = line
            written[key.value] = self._convert(value, (*place, key.value), depth + 1)
        return inherited | written


def read_document(path: Path) -> SweepDocument:
    """Parse a YAML file.

    Raises:
        InputError: If the file is missing, is not valid YAML, or repeats a key.
    """
    require_file(path, "the sweep file")
    warnings: list[str] = []
    return replace(parse_document(path, read_text(path, warnings, most=MAX_BYTES)), warnings=warnings)


def parse_document(path: Path, text: str) -> SweepDocument:
    """Parse YAML text. Error messages name `path` as the source of the text."""
    try:
        root = _compose(text)
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: broken YAML: a control character. Delete it.") from None
    except RecursionError:
        raise InputError(f"{path}: a sweep file may be nested {MAX_DEPTH} deep. Is a bracket left open?") from None
    document = SweepDocument(path, text=text)
    document.data = None if root is None else document._convert(root, ())
    return document


def _compose(text: str) -> yaml.Node | None:
    """Parse text into a tree of YAML nodes, tolerating no-break spaces and unambiguous tabs."""
    # Text copied from a web page is indented with no-break spaces, which YAML would take for part of a key.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,-])\xa0+", lambda match: " " * len(match[0]), text)
    try:
        return _only_document(text)
    except yaml.MarkedYAMLError:
        # YAML forbids tabs as indentation. Accept them if all the usual tab widths that parse give the same structure.
        readings = {}
        for width in (2, 4, 8) if "\t" in text else ():
            with suppress(yaml.MarkedYAMLError):
                root = _only_document(re.sub(r"(?m)^[ \t]+", partial(_expand_tabs, width), text).replace("\t", " "))
                readings[root and yaml.serialize(root)] = root
        if len(readings) != 1:
            raise
        return next(iter(readings.values()))


def _expand_tabs(width: int, indent: re.Match[str]) -> str:
    return indent[0].expandtabs(width)


def _only_document(text: str) -> yaml.Node | None:
    """Return the root node of the text's one non-empty YAML document, or None. A second document is an error."""
    nodes = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not node.tag.endswith(":null")]
    if len(nodes) > 1:
        raise yaml.MarkedYAMLError(problem="a second document starts here", problem_mark=nodes[1].start_mark)
    return nodes[0] if nodes else None


def _describe(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """Return a message for a YAML syntax error, with the offending line and a likely fix."""
    number = error.problem_mark.line if error.problem_mark else 0
    line = [*text.split("\n"), ""][min(number, text.count("\n") + 1)]
    opened = error.context_mark.line if error.context_mark else number
    context = f" ({error.context} from line {opened + 1})" if opened != number else ""
    if "\t" in line:
        fix = "Indent with spaces alone."
    elif re.search(r"\$\{|\{(dataset|attr|obj)\}", line):
        fix = "Put quotes around a value that holds braces."
    elif "\\" in line:
        fix = "Write paths with / or in single quotes."
    else:
        fix = "Check the indentation, brackets and quotes there."
    shown = f"\n  {line.strip()[:200]}" if line.strip() else ""
    return f"{path}, line {number + 1}: broken YAML: {error.problem}{context}. {fix}{shown}"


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
