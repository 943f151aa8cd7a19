"""A model's `preprocess` key."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tasks.images.preprocess import INTERPOLATIONS
from tasks.spec import Spec, one_of

Side = Annotated[int, Field(ge=1, le=4096)]
Mean = Annotated[float, Field(ge=0, le=1)]
Deviation = Annotated[float, Field(gt=0, le=1)]


def _three(given: Any) -> Any:
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3:
        raise ValueError("expected one number, or three for red, green and blue")
    return values


class PreprocessOverride(Spec):
    """The fields of `tasks.images.preprocess.Preprocess` that differ from the model's own."""

    resize: Side | None = None
    squash: bool | None = None
    crop: Side | None = None
    mean: Annotated[tuple[Mean, ...], BeforeValidator(_three)] | None = None
    std: Annotated[tuple[Deviation, ...], BeforeValidator(_three)] | None = None
    interpolation: Annotated[str, one_of(INTERPOLATIONS)] | None = None

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.resize and self.crop and self.crop > self.resize:
            raise ValueError(f"`crop` ({self.crop}) cannot be larger than `resize` ({self.resize})")
        return self

    def changes(self) -> dict[str, Any]:
        """The keys that were given."""
        return self.model_dump(exclude_none=True)
