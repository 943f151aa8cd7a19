"""Building the prompts: the sentences that name pairs, attributes and objects."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, ValidationInfo, field_validator

from tasks.datasets.labels import Labels, PromptKind
from tasks.spec import Spec, one_of

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
Marks = Annotated[str, one_of(("spaces", "keep"), {"space": "spaces"})]
Capitals = Annotated[str, one_of(("lower", "keep"))]
# Cell ids and cache keys include these keys only where they are used, so that an unused key changes neither.
_NEWER_KEYS = ("dots", "capitals", "in_pairs", "in_concepts")

_MOST_TEMPLATES = 200


def _templates(given: Any) -> str | tuple[str, ...]:
    """Validate a template or a list of them. A list of one becomes that template, as it means the same."""
    listed = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(template, str) for template in listed):
        raise ValueError("expected a text or a list of texts (each in quotes, if it starts with a brace or a bracket)")
    if not 1 <= len(distinct := tuple(dict.fromkeys(map(str, listed)))) <= _MOST_TEMPLATES:
        raise ValueError(f"expected 1 to {_MOST_TEMPLATES} templates")
    return distinct if len(distinct) > 1 else distinct[0]


Templates = Annotated[str | tuple[str, ...], BeforeValidator(_templates)]


class Spelling(Spec):
    """Overrides of how labels are written in one kind of prompt. A key that is None is taken from `Prompts`."""

    underscores: Marks | None = None
    dots: Marks | None = None
    capitals: Capitals | None = None
    phrases: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it


class Prompts(Spec):
    """The prompt templates, and the rules for writing labels in them.

    Attributes:
        pair: The template of a pair, or several whose embeddings are averaged.
        attr: The template of an attribute, or several.
        obj: The template of an object, or several.
        underscores: Whether a label's underscores become spaces, or are kept.
        dots: Whether a label's dots become spaces, or are kept.
        capitals: Whether a label's capital letters become lower case, or are kept.
        phrases: Replacement text for some labels. The text is used exactly as written.
        in_pairs: Overrides of `underscores`, `dots`, `capitals` and `phrases` for the prompts of pairs.
        in_concepts: Overrides of the same four keys for the prompts of single attributes and objects.
    """

    pair: Templates = "a photo of a {attr} {obj}"
    attr: Templates = "a photo of something {attr}"
    obj: Templates = "a photo of a {obj}"
    underscores: Marks = "spaces"
    dots: Marks = "spaces"
    capitals: Capitals = "lower"
    phrases: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    in_pairs: Spelling = Spelling()
    in_concepts: Spelling = Spelling()

    @field_validator("pair", "attr", "obj")
    @classmethod
    def _check_placeholders(cls, templates: Templates, info: ValidationInfo) -> Templates:
        wanted = {"attr", "obj"} if info.field_name == "pair" else {str(info.field_name)}
        for template in (templates,) if isinstance(templates, str) else templates:
            if set(_PLACEHOLDER.findall(template)) != wanted:
                names = " and ".join(f"{{{name}}}" for name in sorted(wanted))
                raise ValueError(f"the template {template!r} must hold {names}, and nothing else in braces")
        return templates

    def templates(self, kind: PromptKind) -> tuple[str, ...]:
        """Return the templates of one kind of prompt."""
        return (written,) if isinstance(written := getattr(self, kind), str) else written

    def overridden_by(self, other: Self) -> Self:
        """Return a copy in which the keys that `other` sets take its values. Mappings are merged key by key."""
        return self.model_validate(_merged(self.model_dump(), other.model_dump(exclude_unset=True)))

    def definition(self) -> dict[str, Any]:
        """Return the JSON values that identify these prompts."""
        used = self.model_dump(include=set(_NEWER_KEYS), exclude_defaults=True)
        return self.model_dump(exclude=set(_NEWER_KEYS)) | used

    def words(self, kind: PromptKind, labels: Iterable[str]) -> list[str]:
        """Return the words that stand for each label in one kind of prompt."""
        wording = self.in_pairs if kind == "pair" else self.in_concepts
        rules = {"_": wording.underscores or self.underscores, ".": wording.dots or self.dots}
        spaces = {ord(character): " " for character, rule in rules.items() if rule == "spaces"}
        change_case = str.lower if (wording.capitals or self.capitals) == "lower" else str
        phrases = self.phrases | wording.phrases
        return [phrases.get(label, change_case(label.translate(spaces))) for label in labels]

    def fill(self, kind: PromptKind, labels: Labels, numbers: Sequence[int]) -> list[str]:
        """Return the prompt of each pair, attribute or object (as `kind` says) whose number is in `numbers`.

        With several templates, all prompts of the first are followed by all those of the second, and so on.
        """
        attrs, objs, prompts = self.words(kind, labels.attrs), self.words(kind, labels.objs), []
        for written in self.templates(kind):
            # Escape every other brace, so that format() sees only the placeholders.
            template = re.sub(r"(\{attr\}|\{obj\})|[{}]", lambda match: match[1] or match[0] * 2, written)
            if kind == "pair":
                prompts += [template.format(attr=attrs[a], obj=objs[o]) for a, o in map(labels.shape.split, numbers)]
            else:
                prompts += [template.format_map({kind: (attrs if kind == "attr" else objs)[n]}) for n in numbers]
        return prompts

    def examples(self, labels: Labels) -> list[str]:
        """Return a few prompts as they are filled in, each on a line that names its kind.

        They are for the pair whose labels have the most marks and capitals, as those are the likeliest to read badly.
        """
        pairs, lines = np.unique(labels.pairs[~labels.lacks_attr]).tolist(), []
        pair = max(pairs, key=lambda pair: len(re.findall(r"[^a-z]", "".join(labels.names_of(pair)))))
        attr, obj = labels.shape.split(pair)
        numbers: dict[PromptKind, int] = {"pair": pair, "attr": attr, "obj": obj}
        for kind, number in numbers.items():
            prompts = self.fill(kind, labels, [number])
            more = f" (the mean of {len(prompts)} templates)" if len(prompts) > 1 else ""
            lines.append(f"{kind}: {', '.join(map(repr, prompts[:2]))}{more}")
        return lines


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value) if isinstance(value, dict) else value for key, value in changes.items()
    }
