"""Converting the pixels that a file stores to the picture that an image viewer shows.

This applies the EXIF orientation, puts a background behind transparent pixels, and stretches the contrast of dark or
flat deep images. An image is "deep" if it has more than 8 bits per channel.
"""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np
from PIL import ExifTags, Image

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
# A deep image is stretched if its brightest value, or the span of its values, is below this share of its range.
_DARK, _FLAT = 1 / 4, 1 / 16
_HOT_PIXELS = 0.001  # the fraction of brightest pixels to ignore, as they may be sensor faults or a burnt-in mark


class Quirk(IntFlag):
    """The ways in which a displayed picture differs from its stored pixels. The file index stores these numbers."""

    NONE = 0
    TURNED = 1
    TRANSPARENT = 2
    STRETCHED = 4


@dataclass(frozen=True)
class Rendering:
    """The settings for converting a file's stored pixels to an RGB picture.

    Attributes:
        as_stored: Whether to use the stored pixels, ignoring orientation and transparency and stretching no contrast.
        background: The RGB colour that shows through transparent pixels, with each channel from 0 to 1.
    """

    as_stored: bool = False
    background: tuple[float, ...] = WHITE

    def effect_on(self, quirks: Quirk) -> list[object]:
        """Return JSON values that identify how this rendering changes a file with these quirks; empty if unchanged."""
        if self.as_stored or not quirks:
            return []
        return [int(quirks), *(self.background if Quirk.TRANSPARENT in quirks else ())]

    def apply(self, image: Image.Image) -> tuple[Image.Image, Quirk]:
        """Convert a newly opened image to 8-bit RGB. Return the result, and the quirks that were corrected."""
        quirks, deep = Quirk.NONE, is_deep(image)
        image.load()
        turn, is_grey = turn_of(image.info.get("exif")), image.mode[0] in "IF"
        if self.as_stored:
            return (_eight_bits(image) if is_grey else image).convert("RGB"), quirks
        alpha = None
        if image.has_transparency_data and not is_grey:
            alpha = (image := image.convert("RGBA")).getchannel("A")
        if deep and (stretched := _stretched(image if is_grey else image.convert("RGB"))):
            image, quirks = stretched, Quirk.STRETCHED
        elif is_grey:
            image = _eight_bits(image)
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


def is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits per channel.

    Call this before the image is loaded, because PIL keeps only the highest 8 bits of a colour image.
    """
    return image.mode[0] in "IF" or any(
        depth in str(tile[3]) for tile in getattr(image, "tile", ()) for depth in (";16B", ";16L", ";16N")
    )


def _white_of(image: Image.Image, brightest: float) -> int:
    """Return the pixel value that stands for white in an image.

    32-bit pixels have no standard range, so the smallest of 1, 255 and 65535 that covers `brightest` is used.
    """
    if image.mode == "RGB":
        return 255
    return 65535 if ";16" in image.mode else next((top for top in (1, 255) if brightest <= top), 65535)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits by the full range of its type. PIL's `convert` would clip it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    return Image.fromarray((values * (255 / _white_of(image, values.max()))).round().clip(0, 255).astype(np.uint8))


def _stretched(image: Image.Image) -> Image.Image | None:
    """Stretch a deep image's contrast, so that its darkest value is black and its brightest is white.

    Return None if scaling by the full range of the image's type is good enough.
    """
    values = np.asarray(image, dtype=np.float32)
    finite = values[np.isfinite(values)]
    if not finite.size or (low := float(finite.min())) == (brightest := float(finite.max())):
        # An all-black colour image may have had all its content in the low bits that PIL drops.
        return image if image.mode == "RGB" and not values.any() else None
    white, high = _white_of(image, brightest), float(np.quantile(finite, 1 - _HOT_PIXELS, method="higher"))
    high = high if high > low else brightest
    if low >= 0 and _DARK * white <= high <= white and high - low >= _FLAT * white:
        return None
    levels = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) * (255 / (high - low))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
