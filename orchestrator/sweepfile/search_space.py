"""Validates a setting that is tuned on validation data: `{tune: [...]}`, or `{tune: {low, high, samples}}`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from tasks.spec import Spec, UnknownKeyError, one_of
from tasks.study.axis import Tuned

MAX_SAMPLES = 1000
MAX_CELLS = 50_000  # the most cells that a sweep may have, counting each trial as one


class _Range(Spec):
    low: float
    high: float
    samples: Annotated[int, Field(ge=2, le=MAX_SAMPLES)]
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
        if isinstance(search, dict):
            search = _Range.model_validate(
                {{"min": "low", "max": "high"}.get(k, k): v for k, v in search.items()}
            ).values()
            tally["values"] = tally.get("values", 0) + len(search)
        return Tuned(
            tuple(dict.fromkeys(map(number.validate_python, search if isinstance(search, list) else [search])))
        )

    return BeforeValidator(read)
