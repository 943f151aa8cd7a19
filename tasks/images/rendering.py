"""From the pixels that a file stores to the picture that a viewer shows."""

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
_HOT_PIXELS = 0.001  # the share of the brightest that do not count: a sensor's faults, or a burnt-in mark


class Quirk(IntFlag):
    """The ways in which a picture differs from its stored pixels. The file index keeps these numbers."""

    NONE = 0
    TURNED = 1
    TRANSPARENT = 2
    STRETCHED = 4


@dataclass(frozen=True)
class Rendering:
    """Whether pixels are taken `as_stored`; and if not, the `background` that shows through, from 0 to 1."""

    as_stored: bool = False
    background: tuple[float, ...] = WHITE

    def effect_on(self, quirks: Quirk) -> list[object]:
        """Return JSON values that determine what this does to a file with these quirks; none if it does nothing."""
        if self.as_stored or not quirks:
            return []
        return [int(quirks), *(self.background if Quirk.TRANSPARENT in quirks else ())]

    def apply(self, image: Image.Image) -> tuple[Image.Image, Quirk]:
        """Return an image that has just been opened in 8-bit RGB, and what was changed on the way."""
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
    """Return what sets an image upright, going by its EXIF block. Like a viewer, this ignores a damaged block."""
    if not exif:
        return None
    try:
        (tags := Image.Exif()).load(exif)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # PIL raises errors of many kinds
        return None


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not loaded yet has over 8 bits a channel. Of colour ones, PIL keeps the highest 8."""
    return image.mode[0] in "IF" or any(
        depth in str(tile[3]) for tile in getattr(image, "tile", ()) for depth in (";16B", ";16L", ";16N")
    )


def _white_of(image: Image.Image, brightest: float) -> int:
    """32-bit pixels have no agreed range, so theirs is taken to be the least usual one that holds them."""
    if image.mode == "RGB":
        return 255
    return 65535 if ";16" in image.mode else next((top for top in (1, 255) if brightest <= top), 65535)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image by its whole range. `convert` would clip it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    return Image.fromarray((values * (255 / _white_of(image, values.max()))).round().clip(0, 255).astype(np.uint8))


def _stretched(image: Image.Image) -> Image.Image | None:
    """Return a deep image with its darkest value black and its brightest white, unless its whole range suits it."""
    values = np.asarray(image, dtype=np.float32)
    finite = values[np.isfinite(values)]
    if not finite.size or (low := float(finite.min())) == (brightest := float(finite.max())):
        return image if image.mode == "RGB" and not values.any() else None  # all it shows may be in the lost bits
    white, high = _white_of(image, brightest), float(np.quantile(finite, 1 - _HOT_PIXELS, method="higher"))
    high = high if high > low else brightest
    if low >= 0 and _DARK * white <= high <= white and high - low >= _FLAT * white:
        return None
    levels = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) * (255 / (high - low))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
