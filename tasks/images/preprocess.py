"""How an image becomes a model's input: resize, crop the centre, and normalise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Channels = tuple[float, float, float]

IMAGENET_MEAN: Channels = (0.485, 0.456, 0.406)
IMAGENET_STD: Channels = (0.229, 0.224, 0.225)
INTERPOLATIONS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
ESSENTIALS = ("resize", "crop", "mean", "std")  # the fields of a `Preprocess` that differ most between models

_MOST_OBLONG = 16


def is_oblong(width: int, height: int) -> bool:
    """Return whether an image is so elongated that resizing all of it by its short side could use too much memory."""
    return max(width, height) > _MOST_OBLONG * min(width, height)


@dataclass(frozen=True)
class Preprocess:
    """A preprocessing recipe that every decoder can follow.

    Attributes:
        resize: The length of the short side after resizing, or of both sides with `squash`.
        crop: The side of the central square that is kept.
        squash: Whether the image is resized to a square, ignoring its aspect ratio.
        mean: The mean to subtract from each channel, on a scale from 0 to 1.
        std: The standard deviation to divide each channel by, on the same scale.
        interpolation: `bicubic` or `bilinear`, both antialiased.
        round_down: Whether a crop offset that falls between two pixels is rounded down, as in transformers. Otherwise
            it is rounded to the even pixel, as in torchvision.
        by_torch: Whether the model's own library resizes with torch, as transformers does, rather than with PIL.
    """

    resize: int = 224
    crop: int = 224
    squash: bool = False
    mean: Channels = IMAGENET_MEAN
    std: Channels = IMAGENET_STD
    interpolation: str = "bicubic"
    round_down: bool = False
    by_torch: bool = False

    def canonical(self) -> Self:
        """Return the same recipe, without `round_down` if no offset can fall between two pixels."""
        return replace(self, round_down=False) if self.squash and (self.resize - self.crop) % 2 == 0 else self

    def layout(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return an image's width and height after resizing, and the left and top offsets of the crop."""
        if self.squash:
            width = height = self.resize
        else:
            short = min(width, height)
            width, height = self.resize * width // short, self.resize * height // short
        whole = int if self.round_down else round
        return width, height, whole((width - self.crop) / 2), whole((height - self.crop) / 2)

    def resize_and_crop(self, image: Image.Image) -> Image.Image:
        """Resize and crop an image to `crop` by `crop` pixels with PIL."""
        width, height, left, top = self.layout(*image.size)
        box, method = (left, top, left + self.crop, top + self.crop), INTERPOLATIONS[self.interpolation]
        if is_oblong(width, height):  # resize only the part that is kept
            x, y = image.width / width, image.height / height
            part = (left * x, top * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
            return image.resize((self.crop, self.crop), method, box=part)
        image = image if image.size == (width, height) else image.resize((width, height), method)
        return image if image.size == (self.crop, self.crop) else image.crop(box)

    def apply(self, image: Image.Image) -> NDArray[np.float32]:
        """Convert an RGB image to a normalised `(3, crop, crop)` model input."""
        pixels = np.frombuffer(self.resize_and_crop(image).tobytes(), np.uint8).reshape(self.crop, self.crop, 3)
        values, (mean, std) = pixels.transpose(2, 0, 1).astype(np.float32, order="C"), self._statistics
        return np.asarray((values / 255 - mean) / std, np.float32)

    @cached_property
    def _statistics(self) -> tuple[NDArray[np.float32], ...]:
        return tuple(np.array([self.mean, self.std], dtype=np.float32)[..., None, None])
