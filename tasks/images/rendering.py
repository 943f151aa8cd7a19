"""Converting the pixels that a file stores, of any depth, to the 8-bit picture that an image viewer shows.

All deep images of a dataset go through one linear scale, its *pixel range*, so that a brighter image stays brighter.

This applies the EXIF orientation, puts a background behind transparent pixels, and scales deep images to 8 bits.
"""

import io
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

_STRAY_PIXELS = 0.001  # the share of pixels to ignore at each end, as they may be sensor faults or a burnt-in mark
_STRAY_IMAGES, _OUTLYING = 0.05, 3  # so many images may lie over so many times the others' span beyond those
_NARROW = 1 / 8  # values that span less than this share of the brightest one get a range that does not start at 0
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
WHITE = (1.0, 1.0, 1.0)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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


class Quirk(IntFlag):
    """The ways in which a displayed picture differs from its stored pixels. The file index stores these numbers."""

    NONE = 0
    TURNED = 1
    TRANSPARENT = 2
    DEEP = 8


@dataclass(frozen=True)
class Rendering:
    """The settings for converting a file's stored pixels to an RGB picture.

    Attributes:
        as_stored: Whether to use the stored pixels, ignoring orientation, transparency and `pixel_range`.
        background: The RGB colour that shows through transparent pixels, with each channel from 0 to 1.
        pixel_range: The values of deep images that become black and white. If it is None, each image gets a range of
            its own, which suits only a thumbnail.
    """

    as_stored: bool = False
    background: tuple[float, ...] = WHITE
    pixel_range: PixelRange | None = None

    def effect_on(self, quirks: Quirk) -> list[object]:
        """Return JSON values that identify how this rendering changes a file with these quirks; empty if unchanged."""
        if self.as_stored or not quirks:
            return []
        background = self.background if Quirk.TRANSPARENT in quirks else ()
        return [int(quirks), *background, *(self.pixel_range or () if Quirk.DEEP in quirks else ())]

    def apply(self, image: Image.Image) -> tuple[Image.Image, Quirk]:
        """Convert a newly opened image to 8-bit RGB. Return the result, and the quirks that were corrected."""
        values = deep_values(image) if is_deep(image) and not self.as_stored else None
        image.load()
        quirks, turn, is_grey = Quirk.NONE, turn_of(image.info.get("exif")), image.mode[0] in "IF"
        if self.as_stored:
            return (_scaled_by_type(image) if is_grey else image).convert("RGB"), quirks
        alpha = None
        if image.has_transparency_data and not is_grey:
            alpha = (image := image.convert("RGBA")).getchannel("A")
        if values is not None:
            image, quirks = eight_bits(values, self.pixel_range or covering_range([range_of(values)])), Quirk.DEEP
        image = image.convert("RGB")
        if alpha and alpha.getextrema() != (255, 255):
            ground = Image.new("RGB", image.size, tuple(round(255 * level) for level in self.background))
            image, quirks = Image.composite(image, ground, alpha), quirks | Quirk.TRANSPARENT
        return (image, quirks) if turn is None else (image.transpose(turn), quirks | Quirk.TURNED)


def turn_of(exif: bytes | None) -> Image.Transpose | None:
    """Return the rotation or flip that sets an image upright according to its EXIF block, or None if none is needed.

    A damaged block is ignored, as it is by image viewers.
    """
    if not exif:
        return None
    try:
        (tags := Image.Exif()).load(exif)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # PIL raises errors of many kinds
        return None


def _scaled_by_type(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits by the full range of its type. PIL's `convert` would clip it to white.

    32-bit pixels have no standard range, so the smallest of 1, 255 and 65535 that covers them is used.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if ";16" in image.mode else next((top for top in (1, 255) if values.max() <= top), 65535)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
