"""Converting the pixels that a file stores to the picture that an image viewer shows.

This applies the EXIF orientation, puts a background behind transparent pixels, and scales deep images to 8 bits.
"""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np
from PIL import ExifTags, Image

from tasks.images.deep import PixelRange, covering_range, deep_values, eight_bits, is_deep, range_of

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
