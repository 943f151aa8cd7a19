"""What an entry of the table of axes can say. An axis is a setting of a cell that a sweep may vary."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Protocol

# The values that a cell has so far, by the name of their axis.
Values = Mapping[str, Any]
# The values that an experiment lists for each axis. None leaves the value to the axis's `usual`, or to validation data.
Asked = Mapping[str, tuple[Any, ...] | None]


class Model(Protocol):
    """What the table of axes needs to know of a model."""

    @property
    def layers(self) -> tuple[int, ...]:
        """The numbers of the inner layers whose vectors the model offers."""


@dataclass(frozen=True)
class Choice:
    """The names that an axis can take.

    Attributes:
        names: The valid names.
        aliases: Other spellings that a sweep file may use, each with the name that it stands for.
        takes_plugins: Whether a user's `module:Class` is valid too.
        pattern: A regular expression that matches further valid names.
        example: One name that `pattern` matches, for error messages.
    """

    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)
    takes_plugins: bool = False
    pattern: str | None = None
    example: str = ""


@dataclass(frozen=True)
class Number:
    """The numbers that an axis can take.

    Attributes:
        kind: `float`, or `int` for whole numbers.
        least: The lowest valid number.
        above: A number that valid ones must exceed.
        most: The highest valid number.
        no_limit: A word, such as `all`, that a sweep file may give in place of a number. A cell has None for it.
    """

    kind: type = float
    least: float | None = None
    above: float | None = None
    most: float | None = None
    no_limit: str | None = None

    def __contains__(self, number: Any) -> bool:
        return (
            isinstance(number, Integral if self.kind is int else Real)
            and math.isfinite(number)
            and (self.least is None or float(number) >= self.least)
            and (self.above is None or float(number) > self.above)
            and (self.most is None or float(number) <= self.most)
        )

    def __str__(self) -> str:
        bounds = {"at least": self.least, "above": self.above, "at most": self.most}
        limits = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
        return f"{'a whole number' if self.kind is int else 'a number'} that is {limits}"


@dataclass(frozen=True)
class Tuned:
    """Stands in place of a value that is to be chosen on validation data.

    Attributes:
        tune: The values that a grid tries. A range that gives no number of samples has none.
        span: If a range was given, its lowest value, its highest value and its scale, from which a search draws.
    """

    tune: tuple[Any, ...]
    span: tuple[float, float, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One setting of a cell. It is a key of an experiment, and a column of the results.

    Attributes:
        name: The name of its column, and of its key unless `key` gives another.
        key: Its key in a sweep file, if that differs from its name.
        values: What it can be set to.
        from_dataset: The attribute of a dataset's entry that lists its values, if no key of an experiment does.
        from_method: Whether the entry of a user's method lists its values.
        default: The values of an experiment that leaves its key out.
        usual: Gives a default that depends on the cell's other values.
        off: The value that switches it off. A cell has None for that, so a new axis keeps the ids of existing cells.
        neutral: Its value in a cell to which it does not apply.
        applies: Tells whether a cell has this axis, from its values of the axes above it in the table.
        why_idle: The reason to give if an experiment sets it although it applies to none of the experiment's cells.
        per_evaluation: Whether `applies` also reads the `method` and the `world`. Zero-shot cells can have such axes.
        needs_pairs: Whether it exists only in tasks that predict pairs.
        text_values: The values with which a cell reads prompts. They are left out for a model that embeds no text.
        obstacle: Gives the reason, if there is one, why the experiment's other values or the model rule a value out.
        implies: For some of its values, the values that other axes must then have.
        selects: A function `(labels, settings) -> labels` that chooses the splits' images, as `module:name`.
        after_points: Whether it acts only once the images are points. Cells that differ in it can share the points.
        tunable: Whether a sweep file may give `{tune: ...}` for it.
        candidates: The values among which the validation split chooses, if the experiment gives none.
        least_gain: By how many points another of the `candidates` must beat the first one to be chosen.
        needs_validation: Whether switching it on needs a validation split that can choose.
        repeats: Whether its values are seeds. The report gives the mean over them.
        words: How reports name a value, as a format string with the field `value`.
        label: How a cell's label names a value, if not by `words`. It is a format string with a field for each axis.
        unspoken: A value that is so usual that reports and labels do not name it.
        in_paper: Whether the paper has this axis.
        version: The version of its formula. Raising it recomputes the cells that use this axis, and no others.
    """

    name: str
    key: str = ""
    values: Choice | Number
    from_dataset: str | None = None
    from_method: bool = False
    default: tuple[Any, ...] | None = None
    usual: Callable[[Values], Any] = lambda cell: None
    off: Any = None
    neutral: Any = None

    applies: Callable[[Values], bool] = lambda cell: True
    why_idle: str = ""
    per_evaluation: bool = False
    needs_pairs: bool = False
    text_values: tuple[str, ...] = ()
    obstacle: Callable[[Any, Asked, Model], str | None] = lambda value, asked, model: None
    implies: Mapping[Any, Values] = field(default_factory=dict)

    selects: str | None = None
    after_points: bool = False
    tunable: bool = False
    candidates: tuple[float, ...] = ()
    least_gain: float = 0.0
    needs_validation: bool = False
    repeats: bool = False

    words: str = ""
    label: str | None = None
    unspoken: Any = None
    in_paper: bool = True
    version: int = 1

    @property
    def sweep_key(self) -> str | None:
        """The key under which an experiment lists its values, or None if they come from elsewhere."""
        return None if self.from_dataset or self.from_method else self.key or self.name

    @property
    def kind(self) -> type:
        """The type of its values."""
        return self.values.kind if isinstance(self.values, Number) else str

    @property
    def no_limit(self) -> str | None:
        """The word, such as `all`, that users write for None, if this axis has one."""
        return self.values.no_limit if isinstance(self.values, Number) else None

    def default_in(self, cell: Values) -> Any:
        """Return the value that a cell has if its experiment does not set this axis."""
        return self.default[0] if self.default else self.usual(cell)

    def is_used(self, value: Any) -> bool:
        """Return whether a value has any effect on a cell."""
        return value not in (None, self.off, self.neutral)

    def spoken(self, value: Any) -> str:
        """Return words for a value that need no heading. There are none for a value that is usual or has no effect."""
        if not self.is_used(value) or value == self.unspoken:
            return ""
        text = format(value, "g") if isinstance(value, float) else value
        return self.words.format(value=text) if self.words else f"{self.name} {text}"
