"""Building the prompts: the sentences that name pairs, attributes and objects."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import ValidationInfo, field_validator

from tasks.datasets.labels import Labels, PromptKind
from tasks.spec import Spec, one_of

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDERS = {"pair": {"attr", "obj"}, "attr": {"attr"}, "obj": {"obj"}}
Underscores = Annotated[str, one_of(("spaces", "keep"), {"space": "spaces"})]
Dots = Underscores
Capitals = Annotated[str, one_of(("lower", "keep"))]
# Cell ids and cache keys include these keys only where they are used, so that those of release 0.1.0 stay the same.
_NEWER_KEYS = ("dots", "capitals", "in_pairs", "in_concepts")


class Spelling(Spec):
    """Overrides of how labels are written in one kind of prompt. A key that is None is taken from `Prompts`."""

    underscores: Underscores | None = None
    dots: Dots | None = None
    capitals: Capitals | None = None
    phrases: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it


class Prompts(Spec):
    """The prompt templates, and the rules for writing labels in them.

    Attributes:
        pair: The template of a pair.
        attr: The template of an attribute.
        obj: The template of an object.
        underscores: Whether a label's underscores become spaces, or are kept.
        dots: Whether a label's dots become spaces, or are kept.
        capitals: Whether a label's capital letters become lower case, or are kept.
        phrases: Replacement text for some labels. The text is used exactly as written.
        in_pairs: Overrides of `underscores`, `dots`, `capitals` and `phrases` for the prompts of pairs.
        in_concepts: Overrides of the same four keys for the prompts of single attributes and objects.
    """

    pair: str = "a photo of a {attr} {obj}"
    attr: str = "a photo of something {attr}"
    obj: str = "a photo of a {obj}"
    underscores: Underscores = "spaces"
    dots: Dots = "spaces"
    capitals: Capitals = "lower"
    phrases: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    in_pairs: Spelling = Spelling()
    in_concepts: Spelling = Spelling()

    @field_validator("pair", "attr", "obj")
    @classmethod
    def _check_placeholders(cls, template: str, info: ValidationInfo) -> str:
        wanted = _PLACEHOLDERS[str(info.field_name)]
        if set(_PLACEHOLDER.findall(template)) != wanted:
            names = " and ".join(f"{{{name}}}" for name in sorted(wanted))
            raise ValueError(f"the template {template!r} must hold {names}, and nothing else in braces")
        return template

    def overridden_by(self, other: Self) -> Self:
        """Return a copy in which the keys that `other` sets take its values. Mappings are merged key by key."""
        return self.model_validate(_merged(self.model_dump(), other.model_dump(exclude_unset=True)))

    def definition(self) -> dict[str, Any]:
        """Return the JSON values that identify these prompts."""
        used = self.model_dump(include=set(_NEWER_KEYS), exclude_defaults=True)
        return self.model_dump(exclude=set(_NEWER_KEYS)) | used

    def words(self, kind: PromptKind, labels: Iterable[str]) -> list[str]:
        """Return the words that stand for each label in one kind of prompt."""
        own = self.in_pairs if kind == "pair" else self.in_concepts
        rules = {"_": own.underscores or self.underscores, ".": own.dots or self.dots}
        spaces = {ord(character): " " for character, rule in rules.items() if rule == "spaces"}
        change_case = str.lower if (own.capitals or self.capitals) == "lower" else str
        phrases = self.phrases | own.phrases
        return [phrases.get(label, change_case(label.translate(spaces))) for label in labels]

    def fill(self, kind: PromptKind, labels: Labels, numbers: Iterable[int]) -> list[str]:
        """Return the prompt of each pair, attribute or object (as `kind` says) whose number is in `numbers`."""
        attrs, objs = self.words(kind, labels.attrs), self.words(kind, labels.objs)
        # Escape every other brace, so that format() sees only the placeholders.
        template = re.sub(r"(\{attr\}|\{obj\})|[{}]", lambda match: match[1] or match[0] * 2, getattr(self, kind))
        if kind == "pair":
            return [template.format(attr=attrs[n // len(objs)], obj=objs[n % len(objs)]) for n in numbers]
        return [template.format_map({kind: (attrs if kind == "attr" else objs)[n]}) for n in numbers]


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value) if isinstance(value, dict) else value for key, value in changes.items()
    }
