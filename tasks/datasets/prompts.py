"""The sentences that stand for pairs, attributes and objects."""

import re
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import ValidationInfo, field_validator

from tasks.catalog import PromptKind
from tasks.datasets.labels import Labels
from tasks.spec import Spec, one_of

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDERS = {"pair": {"attr", "obj"}, "attr": {"attr"}, "obj": {"obj"}}


class Prompts(Spec):
    """Templates, and how labels are worded in them.

    Attributes:
        pair: The template of a pair.
        attr: The template of an attribute.
        obj: The template of an object.
        underscores: Whether those in a label become spaces, as dots do, or are kept.
        phrases: Words that replace a label, exactly as they are written.
    """

    pair: str = "a photo of a {attr} {obj}"
    attr: str = "a photo of something {attr}"
    obj: str = "a photo of a {obj}"
    underscores: Annotated[str, one_of(("spaces", "keep"), {"space": "spaces"})] = "spaces"
    phrases: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it

    @field_validator("pair", "attr", "obj")
    @classmethod
    def _check_placeholders(cls, template: str, info: ValidationInfo) -> str:
        wanted = _PLACEHOLDERS[str(info.field_name)]
        if set(_PLACEHOLDER.findall(template)) != wanted:
            names = " and ".join(f"{{{name}}}" for name in sorted(wanted))
            raise ValueError(f"the template {template!r} must hold {names}, and nothing else in braces")
        return template

    def overridden_by(self, other: Self) -> Self:
        """These prompts, with every key that `other` gives taken from there."""
        given = other.model_dump(exclude_unset=True)
        return self.model_copy(update=given | {"phrases": self.phrases | other.phrases})

    def fill(self, kind: PromptKind, labels: Labels, numbers: Iterable[int]) -> list[str]:
        """The prompts of the pairs, attributes or objects with these numbers."""
        attrs, objs = [self._words(label) for label in labels.attrs], [self._words(label) for label in labels.objs]
        # Lone braces are doubled, so that format() sees the placeholders alone.
        template = re.sub(r"(\{attr\}|\{obj\})|[{}]", lambda match: match[1] or match[0] * 2, getattr(self, kind))
        if kind == "pair":
            return [template.format(attr=attrs[n // len(objs)], obj=objs[n % len(objs)]) for n in numbers]
        return [template.format_map({kind: (attrs if kind == "attr" else objs)[n]}) for n in numbers]

    def _words(self, label: str) -> str:
        if label in self.phrases:
            return self.phrases[label]
        words = label.replace(".", " ").lower()
        return words if self.underscores == "keep" else words.replace("_", " ")
