"""Bringing deep images, which have more than 8 bits per channel, down to the 8 bits that models take.

All deep images of a dataset go through one linear scale, its *pixel range*, so that a brighter image stays brighter.
"""

import io
import math
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

_STRAY_PIXELS = 0.001  # the share of pixels to ignore at each end, as they may be sensor faults or a burnt-in mark
_STRAY_IMAGES, _OUTLYING = 0.05, 3  # so many images may lie over so many times the others' span beyond those
_NARROW = 1 / 8  # values that span less than this share of the brightest one get a range that does not start at 0
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


class PixelRange(NamedTuple):
    """The darkest and the brightest value of an image, or the values that a scale turns into black and white."""

    low: float
    high: float

    def loses(self, image: "PixelRange") -> bool:
        """Return whether this scale turns all of an image black, or cuts off more than half of its range."""
        if image.low == image.high:
            return not self.low <= image.low <= self.high
        shown = min(image.high, self.high) - max(image.low, self.low)
        return 2 * shown < image.high - image.low or 255 * (image.high - self.low) < self.high - self.low

    def __str__(self) -> str:
        return f"[{', '.join(np.format_float_positional(value, trim='-') for value in self)}]"


def is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits per channel.

    Call this before the image is loaded, because PIL keeps only the highest 8 bits of a colour image.
    """
    return image.mode[0] in "IF" or any(
        depth in str(tile[3]) for tile in getattr(image, "tile", ()) for depth in (";16B", ";16L", ";16N")
    )


def deep_values(image: Image.Image) -> NDArray[np.float64]:
    """Load a newly opened deep image, and return its `(height, width)` or `(height, width, 3)` stored values."""
    if image.mode[0] in "IF":
        return np.asarray(image, np.float64)
    low_bytes = _low_bytes(image) or image
    return 256 * np.asarray(image.convert("RGB"), np.float64) + np.asarray(low_bytes.convert("RGB"))


def range_of(values: NDArray[np.float64]) -> PixelRange:
    """Return the range of an image's finite values, without a few stray ones unless they are all that it shows."""
    if not (finite := values[np.isfinite(values)]).size:
        return PixelRange(0.0, 0.0)
    low, high = np.quantile(finite, [_STRAY_PIXELS, 1 - _STRAY_PIXELS], method="nearest").tolist()
    return PixelRange(low, high) if low < high else PixelRange(float(finite.min()), float(finite.max()))


def without_outliers(images: Collection[PixelRange]) -> list[PixelRange]:
    """Return the ranges without the few, if any, that reach so far that a scale for them would darken all others."""
    lows, highs = np.array(list(images)).T
    low, high = np.quantile(lows, _STRAY_IMAGES, method="lower"), np.quantile(highs, 1 - _STRAY_IMAGES, method="higher")
    reach = _OUTLYING * (high - low)
    return [image for image in images if low - reach <= image.low and image.high <= high + reach]


def covering_range(images: Collection[PixelRange]) -> PixelRange:
    """Return a round range that holds those of all the images, such as 0 to 4095 for a 12-bit camera.

    Its ends come from powers of two, so one more image seldom moves them, which would mean embedding all again.
    """
    low, high = min(image.low for image in images), max(image.high for image in images)
    if low >= 0 and (low == high or high - low >= _NARROW * high):
        top = _power_of_two(high)
        return PixelRange(0.0, top - 1 if top >= 256 and high <= top - 1 else top)
    step = _power_of_two(high - low) / 2
    first = math.floor(low / step)
    return PixelRange(step * first, step * max(math.ceil(high / step), first + 1))


def eight_bits(values: NDArray[np.float64], scale: PixelRange) -> Image.Image:
    """Return the picture in which the ends of `scale` are black and white. Values that are not numbers are black."""
    levels = (np.nan_to_num(values, nan=scale.low).clip(*scale) - scale.low) * (255 / (scale.high - scale.low))
    return Image.fromarray(levels.round().astype(np.uint8))


def _power_of_two(least: float) -> float:
    return 2.0 ** math.ceil(math.log2(least)) if least else 1.0


def _low_bytes(image: Image.Image) -> Image.Image | None:
    """Return the low 8 bits of a 16-bit colour image that is not loaded yet, or None if PIL cannot reach them.

    PIL keeps the high byte of each value. Told that the file has the other byte order, it keeps the low one.
    """
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()))
    for place, tile in enumerate(twin.tile):
        layout, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not isinstance(layout, str) or not _DEEP_COLOUR.fullmatch(layout):
            return None
        swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
        twin.tile[place] = tile._replace(args=(swapped, *others) if others else swapped)
    return twin
