"""The schema of the values that a setting takes: lists of them, `{tune: ...}` and `search`."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from tasks.spec import Spec, UnknownKeyError, one_of
from tasks.study.axis import Tuned

MAX_SAMPLES = 1000
MAX_CELLS = 50_000  # the most cells that a sweep may have, counting each trial as one


class SearchSpec(Spec):
    """A search that tries so many `trials` of the tuned settings, in place of every combination."""

    algorithm: Annotated[str, one_of(("optuna", "random"))] = "optuna"
    trials: Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0


class _Range(Spec):
    low: float
    high: float
    samples: Annotated[int, Field(ge=2, le=MAX_SAMPLES)] | None = None
    scale: Annotated[str, one_of(("linear", "log"))] = "linear"

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high or (self.scale == "log" and self.low <= 0):
            raise ValueError("`low` must be less than `high`, and above 0 on a log scale")
        return self

    def values(self) -> list[float]:
        """Return `samples` values from `low` to `high` inclusive, evenly spaced on the range's scale.

        They are rounded to 10 significant digits, so that they share cache entries with the same numbers written as a
        list.
        """
        if self.samples is None:
            return []
        steps, low, high = [step / (self.samples - 1) for step in range(self.samples)], self.low, self.high
        exact = [low * (high / low) ** step if self.scale == "log" else low + (high - low) * step for step in steps]
        return [float(f"{value:.10g}") for value in exact]


def number_or_tuned(number_type: Any) -> BeforeValidator:
    """Return a validator that accepts a number of `number_type`, or a `{tune: ...}` search over such numbers."""
    number: TypeAdapter[float] = TypeAdapter(number_type)

    def read(given: Any, info: ValidationInfo) -> float | Tuned:
        if not isinstance(given, dict):
            return number.validate_python(given)
        if unknown := [key for key in given if key != "tune"]:
            raise UnknownKeyError(unknown[0], ["tune"])
        if not (search := given.get("tune")):
            raise ValueError(
                "expected values to try, as in {tune: [0.1, 0.2]} or {tune: {low: 0.1, high: 1, samples: 10}}"
            )
        # Count the values over the whole sweep, because a few short ranges can expand to millions of them.
        tally = {} if info.context is None else info.context
        if tally.get("values", 0) > MAX_CELLS:
            raise ValueError(f"the sweep has over {MAX_CELLS:,} values to try, which is the limit of cells and trials")
        span = None
        if isinstance(search, dict):
            ends = _Range.model_validate({{"min": "low", "max": "high"}.get(k, k): v for k, v in search.items()})
            span = number.validate_python(ends.low), number.validate_python(ends.high), ends.scale
            search = ends.values()
            tally["values"] = tally.get("values", 0) + len(search)
        values = search if isinstance(search, list) else [search]
        return Tuned(tuple(dict.fromkeys(map(number.validate_python, values))), span)

    return BeforeValidator(read)


T = TypeVar("T")


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("the list is empty. Give a value, or delete the key to get its default")
    return tuple(dict.fromkeys(values))


_LISTING = (
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    AfterValidator(_distinct),
)
# A list without repeats, for which a sweep file may also give a single value.
Listed = Annotated[tuple[T, ...], _LISTING[0], _LISTING[1]]
