"""A model's `preprocess` key."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tasks.images.preprocess import INTERPOLATIONS
from tasks.images.rendering import WHITE, Rendering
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
    """The fields of a `Preprocess` that differ from the model's own, and those of a `Rendering`."""

    resize: Side | None = None
    squash: bool | None = None
    crop: Side | None = None
    mean: Annotated[tuple[Mean, ...], BeforeValidator(_three)] | None = None
    std: Annotated[tuple[Deviation, ...], BeforeValidator(_three)] | None = None
    interpolation: Annotated[str, one_of(INTERPOLATIONS)] | None = None
    as_stored: bool | None = None
    background: Annotated[tuple[Mean, ...], BeforeValidator(_three)] | None = None

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.resize and self.crop and self.crop > self.resize:
            raise ValueError(f"`crop` ({self.crop}) cannot be larger than `resize` ({self.resize})")
        if self.as_stored and self.background:
            raise ValueError("`as_stored` ignores transparency, so `background` does nothing. Delete one")
        return self

    def changes(self) -> dict[str, Any]:
        """The keys of the recipe that were given."""
        return self.model_dump(exclude_none=True, exclude={"as_stored", "background"})

    def rendering(self) -> Rendering:
        """Return how files become the pictures that the recipe starts from."""
        return Rendering(bool(self.as_stored), self.background or WHITE)
