"""The `preprocess` key of a model's entry, which overrides parts of the model's own preprocessing."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tasks.images.deep import PixelRange
from tasks.images.preprocess import ESSENTIALS, INTERPOLATIONS
from tasks.images.rendering import WHITE, Rendering
from tasks.spec import Spec, one_of

Side = Annotated[int, Field(ge=1, le=4096)]
Mean = Annotated[float, Field(ge=0, le=1)]
Deviation = Annotated[float, Field(gt=0, le=1)]


def _per_channel(given: Any) -> Any:
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3:
        raise ValueError("expected one number, or three for red, green and blue")
    return values


def _two_ends(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("expected the values for black and for white, as in [0, 4095]")
    return given


class PreprocessOverride(Spec):
    """Overrides for the fields of a model's `Preprocess` and `Rendering`. None keeps the model's own value."""

    resize: Side | None = None
    squash: bool | None = None
    crop: Side | None = None
    mean: Annotated[tuple[Mean, ...], BeforeValidator(_per_channel)] | None = None
    std: Annotated[tuple[Deviation, ...], BeforeValidator(_per_channel)] | None = None
    interpolation: Annotated[str, one_of(INTERPOLATIONS)] | None = None
    as_stored: bool | None = None
    background: Annotated[tuple[Mean, ...], BeforeValidator(_per_channel)] | None = None
    pixel_range: Annotated[tuple[float, float], BeforeValidator(_two_ends)] | None = None

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.resize and self.crop and self.crop > self.resize:
            raise ValueError(f"`crop` ({self.crop}) cannot be larger than `resize` ({self.resize})")
        if self.as_stored and self.background:
            raise ValueError("`as_stored` ignores transparency, so `background` does nothing. Delete one")
        if self.as_stored and self.pixel_range:
            raise ValueError("`as_stored` scales an image by its type, so `pixel_range` does nothing. Delete one")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` must go from a lower value to a higher one, as in [0, 4095]")
        return self

    @property
    def is_whole(self) -> bool:
        """Whether it sets both sizes and both statistics, in place of the model's own."""
        return self.changes().keys() >= set(ESSENTIALS)

    def changes(self) -> dict[str, Any]:
        """Return the fields of `Preprocess` that the user set, with their values."""
        return self.model_dump(exclude_none=True, exclude={"as_stored", "background", "pixel_range"})

    def rendering(self) -> Rendering:
        """Return the settings that turn image files into the RGB pictures that preprocessing starts from."""
        pixel_range = PixelRange(*self.pixel_range) if self.pixel_range else None
        return Rendering(bool(self.as_stored), self.background or WHITE, pixel_range)
